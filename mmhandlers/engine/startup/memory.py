"""How much of a GPU the pool of pages takes."""

from mmhandlers.checkpoint.placement import empty_gpu_cache, free_on_gpu
from mmhandlers.engine.kv_cache import pages_for
from mmhandlers.engine.paged_runner import PagedRunner
from mmhandlers.engine.prefix_cache import PAGE
from mmhandlers.settings import MB, Settings

# Of what is free. The rest is for the passes themselves, for features, and for another model on the card.
USUAL_SHARE = 1 / 2
PASS_BYTES = 2_500 * MB  # left for a large photo, where one whole context needs more than that share
LARGEST_SHARE = 0.9  # whatever BATCH_MB says
LONG_SEQUENCE = 8_192  # tokens; a pool that holds a full batch of these need not be larger


def pool_pages(runner: PagedRunner, settings: Settings, sequences: int, generates: bool) -> int:
    empty_gpu_cache()
    free, context = free_on_gpu(runner.device), runner.model.builder.context
    usual = max(free * USUAL_SHARE, min((context + 2 * PAGE) * runner.token_bytes, free - PASS_BYTES))
    room = min(settings.batch_mb * MB, free * LARGEST_SHARE) if settings.batch_mb else usual
    # An embedding holds its pages only while it is prefilled.
    beside = sequences * min(context, LONG_SEQUENCE) if generates else 2 * settings.batch_tokens
    return min(int(room) // (runner.token_bytes * PAGE) - 1, pages_for(context + beside))
