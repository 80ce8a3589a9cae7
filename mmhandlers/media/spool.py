"""Keep a long recording's samples in a temporary file, so that memory does not grow with its length."""

import mmap
from collections.abc import Iterable
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from mmhandlers.errors import InferenceError

IN_MEMORY_BYTES = 1 << 23  # two minutes at 16 kHz


def spooled(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Join float32 blocks. The file has no name, and goes with the array."""
    with SpooledTemporaryFile(IN_MEMORY_BYTES, buffering=0) as file:
        size = 0
        for block in blocks:
            size += block.nbytes
            try:
                file.write(block.data)
                if file.tell() != size:
                    raise OSError
            except OSError:
                raise InferenceError(
                    "The server's temporary folder has no room for this recording. "
                    "Choose a stretch with 'start' and 'end', or point TMPDIR to a larger disk."
                ) from None
        file.seek(0)
        buffer = mmap.mmap(file.fileno(), size) if size > IN_MEMORY_BYTES else bytearray(file.read())
    return np.ndarray(size // 4, np.float32, buffer)


def page_out(samples: np.ndarray) -> None:
    """Let go of what was read of a spooled recording. It is read from the file again when needed."""
    owner: Any = samples
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
