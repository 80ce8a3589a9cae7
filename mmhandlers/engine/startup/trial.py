"""Try something faster, and step aside with a warning if it fails."""

import logging
from collections.abc import Callable
from typing import Any

from mmhandlers.engine.faults import DeviceLost, check_devices
from mmhandlers.engine.model_runner import ModelRunner
from mmhandlers.errors import StartupError
from mmhandlers.settings import Lever

logger = logging.getLogger(__name__)

NO_FAST_PATH = "MMHANDLERS_FAST_PATH=false"


def passes(name: str, check: Callable[[], None], network: Any, way_out: str) -> bool:
    """`way_out` is the setting that skips this check, for when it takes the GPU down with it."""
    try:
        try:
            check()
        except Exception as error:
            logger.info("The start-up check raised.", exc_info=True)
            check_devices(network)
            logger.warning(
                "%s failed its start-up check and is turned off: %s: %s", name, type(error).__name__, error
            )
            return False
    except DeviceLost as lost:
        raise StartupError(
            f"{name} broke the GPU's context in its start-up check ({lost}). Set {way_out}."
        ) from None
    return True


def try_lever(lever: Lever, turn_on: Callable[[], None], runner: ModelRunner) -> bool:
    """Turn a lever on. If it fails its check, the runner gets its attributes back."""
    before, way_out = vars(runner).copy(), f"MMHANDLERS_DISABLED_LEVERS={lever}"
    if passes(f"The lever {lever}", turn_on, runner.model.network, way_out):
        return True
    runner.__dict__ = before
    return False
