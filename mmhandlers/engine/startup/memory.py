"""How much memory attention states take."""

from mmhandlers.checkpoint.placement import empty_gpu_cache, free_on_gpu
from mmhandlers.engine.attention.recurrent import state_bytes
from mmhandlers.engine.kv_cache import pages_for
from mmhandlers.engine.paged_runner import PagedRunner
from mmhandlers.engine.prefix_cache import PAGE
from mmhandlers.engine.recurrent_cache import RESERVED_SLOTS
from mmhandlers.settings import MB, Settings

CPU_BATCH_BYTES = 2_000 * MB
# Of what is free on a GPU. The rest is for the passes themselves, for features, and for another model.
USUAL_SHARE = 1 / 2
PASS_BYTES = 2_500 * MB  # left for a large photo, where one whole context needs more than that share
LARGEST_SHARE = 0.9  # whatever BATCH_MB says
LONG_SEQUENCE = 8_192  # tokens; a pool that holds a full batch of these need not be larger
SPARE_SLOTS = 8  # so that a small batch keeps some snapshots too


def pool_size(runner: PagedRunner, settings: Settings, sequences: int, generates: bool) -> tuple[int, int]:
    """How many pages to allocate, and how many slots for recurrent states."""
    empty_gpu_cache()
    free, context = free_on_gpu(runner.device), runner.model.builder.context
    usual = max(free * USUAL_SHARE, min((context + 2 * PAGE) * runner.token_bytes, free - PASS_BYTES))
    room = min(settings.batch_mb * MB, free * LARGEST_SHARE) if settings.batch_mb else usual
    # An embedding holds its pages only while it is prefilled.
    beside = sequences * min(context, LONG_SEQUENCE) if generates else 2 * settings.batch_tokens
    slot_bytes, slots = state_bytes(runner.decoder), 0
    if slot_bytes:  # one for each sequence and one for a snapshot, in up to half of the room
        slots = min(2 * sequences + SPARE_SLOTS, int(room / 2) // slot_bytes - RESERVED_SLOTS)
        room -= (slots + RESERVED_SLOTS) * slot_bytes
    return min(int(room) // (runner.token_bytes * PAGE) - 1, pages_for(context + beside)), slots
