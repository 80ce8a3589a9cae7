"""Turn a library's exception into an error of our own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mmhandlers.errors import LimitError, MediaError, MMHandlersError

logger = logging.getLogger(__name__)


def damaged(what: str) -> str:
    return f"the {what} is damaged or cut short. Send the whole file, or export it again."


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """Raise MediaError(message) for any foreign exception: on bad input, decoders raise nearly every type."""
    try:
        yield
    except MMHandlersError:
        raise
    except MemoryError:
        raise LimitError("there is not enough memory to read the file. Send a smaller one.") from None
    except Exception as error:
        # The type alone, since the text may quote the payload, a URL or a heap address.
        logger.info("%s: %s", type(error).__name__, message)
        raise MediaError(message) from None
