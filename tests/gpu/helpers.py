import re
from functools import cache
from typing import get_args

from mmhandlers import EndpointHandler
from mmhandlers.settings import Lever
from tests.engine.builds import PLAIN
from tests.engine.traffic import GREEDY, traffic

LEVERS = set(get_args(Lever)) - {"delta_rule"}  # which only linear attention has
WITHOUT_GRID_TOWER = ("gemma3", "idefics3", "qwen2_audio", "projector")
PLAIN_ONLY = ("clip", "gemma4")


def levers_on(caplog):
    """By the last start-up's log line."""
    lines = re.findall(r"GPU levers on: (.*?)\. Off", caplog.text)
    return set(lines[-1].split(", ")) - {"none"} if lines else None


def levers_of(build):
    if build in PLAIN_ONLY:
        return None
    if build in ("qwen3_vl_embedding", "qwen3_vl_reranker"):
        return LEVERS - {"paged_attention", "batched_sampler", "cuda_graphs", "drafts"}
    if build == "qwen3_5":
        return LEVERS - {"drafts"} | {"delta_rule"}
    return LEVERS - {"packed_tower"} if build in WITHOUT_GRID_TOWER else LEVERS


def chat_settings(build):
    return {"task": "vl-chat"} if build == "glm_ocr" else {}


@cache
def cpu_traffic(tiny, build):
    with EndpointHandler(tiny(build), **PLAIN, **chat_settings(build)) as plain:
        return list(traffic(build, plain, GREEDY))
