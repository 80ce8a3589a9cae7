"""Put a library's exception into our own words. The host sends str(error) to the caller and logs nothing."""

import logging

from mmhandlers.errors import InferenceError, MMHandlersError

logger = logging.getLogger(__name__)

CLOSED = "This handler has been closed. Make a new one."
OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "alloc_failed")


class OutOfMemory(InferenceError):
    """Worth another try with more room."""


def own_error(error: Exception) -> MMHandlersError:
    if isinstance(error, MMHandlersError):
        return error
    said = str(error).lower()
    if isinstance(error, MemoryError) or any(sign in said for sign in OUT_OF_MEMORY_SIGNS):
        logger.warning("Out of memory: %s", str(error).partition("\n")[0])
        return OutOfMemory(
            "There is not enough memory for this input. Lower 'max_pixels' (or MMHANDLERS_MAX_PIXELS), "
            "send less at once, or use a larger machine."
        )
    logger.error("A request failed unexpectedly.", exc_info=error)
    return InferenceError(
        f"The model failed on this input ({type(error).__name__}). The server's log has the cause."
    )


def settled(failure: Exception) -> MMHandlersError:
    """Our own error for a failure, with no traceback.

    A traceback and the frames that hold its error form a cycle, which would keep the request's media
    in memory until the garbage collector next runs.
    """
    error = own_error(failure)
    link: BaseException | None = failure
    while link is not None:
        link.__traceback__, link = None, link.__context__
    return error
