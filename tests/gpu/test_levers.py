"""Each GPU lever on, off and made to fail. The output is always the CPU's plain path's."""

import sys

import pytest
import torch

from mmhandlers.engine import kernels, packed_tower, paged_runner
from mmhandlers.engine.batched_sampler import BatchedSampler
from mmhandlers.engine.kernels import layer, paged
from mmhandlers.engine.paged_runner import PagedRunner
from mmhandlers.engine.startup import levers
from mmhandlers.engine.transfers import PinnedTransfers
from tests.engine.builds import BUILDS
from tests.engine.traffic import assert_same_results
from tests.gpu.helpers import LEVERS, chat_settings, cpu_traffic, levers_of, levers_on

pytestmark = pytest.mark.cuda

BUILD = "qwen3_vl"


def left_without(lever):
    return LEVERS - {lever} - ({"overlap"} if lever == "batched_sampler" else set())


@pytest.mark.parametrize("build", BUILDS)
def test_all_levers_together_change_no_output(on_gpu, tiny, caplog, build):
    batches = cpu_traffic(tiny, build)
    assert_same_results(on_gpu(build, **chat_settings(build)), batches)
    assert levers_on(caplog) == levers_of(build)


@pytest.mark.parametrize(
    "settings",
    [
        {"cache_mb": 0},
        {"batch_size": 1},
        {"batch_size": 2, "batch_tokens": 100},
        {"batch_mb": 1},
        {"cuda_graphs": False},
        {"disabled_levers": ",".join(sorted(LEVERS))},
    ],
    ids=str,
)
def test_a_setting_changes_no_output(on_gpu, tiny, caplog, settings):
    batches = cpu_traffic(tiny, BUILD)
    assert_same_results(on_gpu(BUILD, **settings), batches)
    assert "start-up check" not in caplog.text


@pytest.mark.parametrize("lever", sorted(LEVERS))
def test_a_lever_can_be_turned_off_alone(on_gpu, tiny, caplog, lever):
    batches = cpu_traffic(tiny, BUILD)
    assert_same_results(on_gpu(BUILD, disabled_levers=lever), batches)
    assert levers_on(caplog) == left_without(lever)
    assert "start-up check" not in caplog.text


def does_not_compile(*_):
    raise RuntimeError("Failed to find C compiler")


def stores_nothing(usual, heads, cos, sin, states, *rest):
    return usual(heads, cos, sin, states.clone(), *rest)


def reads_frozen_lengths(usual, pool, slots, tables, *rest):
    """What Python saw while the graph was recorded stays in it."""
    pages, offsets, lengths = tables
    longest = 1 if torch.cuda.is_current_stream_capturing() else 10**6
    return usual(pool, slots, (pages, offsets, lengths.clamp(max=longest)), *rest)


def feeds_back_a_stale_token(usual, runner, chunks):
    if runner.overlaps:
        runner.sampler.last_tokens.zero_()
    return usual(runner, chunks)


def lets_a_guess_see_the_next(usual, rows, pages, count):
    ends = {row[5]: row[4] for row in rows}  # by where a sequence's pages begin
    return usual([(*row[:4], ends[row[5]], *row[5:]) for row in rows], pages, count)


FAULTS = {
    "1% off": ("varlen_attention", levers, "builtin_attention", lambda usual, *args: usual(*args) * 1.01),
    "drops the last key": (
        "paged_attention",
        paged,
        "paged_attention",
        lambda usual, *args: usual(*args[:4], (args[4] - 1).clamp(min=1), *args[5:]),
    ),
    "no compiler": ("paged_attention", paged, "paged_attention", does_not_compile),
    "a wrong epsilon": ("fused_layers", layer, "add_rms_norm", lambda usual, *args: usual(*args[:4], 1e-2)),
    "stores nothing": ("fused_layers", layer, "rotate_and_store", stores_nothing),
    "no positions": (
        "packed_tower",
        packed_tower,
        "_derived_from",
        lambda usual, *args: usual(*args) | {"position_ids": usual(*args)["position_ids"] * 0},
    ),
    "ignores top-p": ("batched_sampler", BatchedSampler, "_keep_the_likely", lambda _, *args: args[2]),
    "frozen lengths": ("cuda_graphs", paged_runner, "PagedDecode", reads_frozen_lengths),
    "guesses see ahead": ("drafts", paged_runner, "decode_inputs", lets_a_guess_see_the_next),
    "a stale token": ("overlap", PagedRunner, "decode", feeds_back_a_stale_token),
    "no pinned memory": ("overlap", PinnedTransfers, "download", does_not_compile),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lever_that_fails_steps_aside_alone(on_gpu, tiny, caplog, monkeypatch, fault):
    lever, owner, name, faulty = FAULTS[fault]
    batches, usual = cpu_traffic(tiny, BUILD), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: faulty(usual, *args))
    assert_same_results(on_gpu(BUILD), batches)
    assert levers_on(caplog) == left_without(lever)
    (warning,) = (record.message for record in caplog.records if "turned off" in record.message)
    assert warning.startswith(f"The lever {lever} failed its start-up check and is turned off")


def test_without_triton_the_other_levers_stay(on_gpu, tiny, caplog, monkeypatch):
    for name in ("layer", "paged"):
        monkeypatch.delattr(kernels, name)
        monkeypatch.setitem(sys.modules, f"{kernels.__name__}.{name}", None)
    assert_same_results(on_gpu(BUILD), cpu_traffic(tiny, BUILD))
    assert levers_on(caplog) == LEVERS - {"paged_attention", "fused_layers"}


def test_a_pool_that_disagrees_leaves_the_plain_path(on_gpu, tiny, caplog, monkeypatch):
    batches, usual = cpu_traffic(tiny, BUILD), PagedRunner.prefill
    monkeypatch.setattr(PagedRunner, "prefill", lambda *args: usual(*args).flip(2))
    assert_same_results(on_gpu(BUILD), batches)
    assert "The fast path failed its start-up check" in caplog.text
    assert levers_on(caplog) is None
