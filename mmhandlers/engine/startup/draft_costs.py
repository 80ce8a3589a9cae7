"""What a guess costs on each device, as a share of the part of a decode step that reads the weights."""

from mmhandlers.engine.cuda_graph import MOST_ROWS
from mmhandlers.engine.drafts import Drafting
from mmhandlers.engine.paged_runner import PagedRunner
from mmhandlers.network.decoder import Decoder

CPU_ROW, CPU_STEP = 0.15, 0.05  # measured with granite-docling
# Estimates. A step with drafts is read before the next is launched, so the GPU waits for the host.
GPU_ROW, GPU_STEP = 1 / 32, 1 / 4
GATHERED_ROW = 1 / 8  # without the paged kernel, each row copies its sequence's keys
EXPERT_ROW = 1 / 2  # each row reads weights of its own


def drafting_on_a_cpu(decoder: Decoder) -> Drafting:
    return Drafting(EXPERT_ROW if decoder.has_experts else CPU_ROW, CPU_STEP, lambda _: MOST_ROWS)


def drafting_on_a_gpu(runner: PagedRunner) -> Drafting:
    """Drafts never make a step larger than the largest graph."""
    row = GPU_ROW if runner.kernels.paged_attention else GATHERED_ROW
    most_rows = runner.graphs.most_rows if runner.graphs else lambda _: MOST_ROWS
    return Drafting(EXPERT_ROW if runner.decoder.has_experts else row, GPU_STEP, most_rows)
