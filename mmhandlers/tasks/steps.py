"""What our own tasks may yield, besides the public jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmhandlers.processing.jobs import Generate


@dataclass(frozen=True)
class Compute:
    """Work on pixels that needs no model. It runs beside the request's thread, and gives what it returns."""

    function: Callable[[], Any]


@dataclass(frozen=True)
class Live(Generate):
    """A job whose text is sure to be its generator's own, so that it can be streamed as it is written."""
