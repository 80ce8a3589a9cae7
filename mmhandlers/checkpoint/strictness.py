"""Make a load that went wrong fail at start-up, in words that name the way out."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from mmhandlers.errors import MMHandlersError, RemoteCodeError, StartupError

MORE_ROOM = "Stop what else uses it, use a larger one, or set MMHANDLERS_QUANTIZE."


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn what a library raises into a StartupError. The operator reads it, so it keeps their words."""
    try:
        yield
    except MMHandlersError:
        raise
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise StartupError(f"Could not load {what}: the GPU ran out of memory. {MORE_ROOM}") from error
        if "trust_remote_code" in str(error):
            raise RemoteCodeError(
                f"{what} needs Python code from the model's repo. If you trust that code, set "
                "MMHANDLERS_TRUST_REMOTE_CODE=1."
            ) from error
        raise StartupError(f"Could not load {what}: {type(error).__name__}: {error}") from error


def refuse_missing(source: str, missing: Collection[str]) -> None:
    if missing:
        raise StartupError(
            f"{source} lacks {len(missing)} of the model's weights, which would be left random: "
            f"{', '.join(sorted(missing)[:5])}. Check that the files are whole and that TASK suits them."
        )
