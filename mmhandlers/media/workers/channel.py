"""Messages between a worker and its parent: pickles, with pixels and samples sent beside them uncopied."""

import io
import pickle
import socket
import struct
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from PIL import Image

TICK_MICROSECONDS = 20_000
BAND_PIXELS = 1 << 18  # an image is sent in bands, so that neither side holds it twice
LENGTH = struct.Struct("!Q")

Box = tuple[int, int, int, int]


class Channel:
    """One end of a socket pair. It raises EOFError once the other end has gone.

    `name` may give a key for an object that both ends know, and `find` turns such a key into the object.
    `on_tick` is called at least every 20 ms of waiting, and may raise to give up.
    """

    def __init__(
        self,
        end: socket.socket,
        name: Callable[[Any], Hashable | None],
        find: Callable[[Any], Any],
        on_tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._end, self._name, self._find, self._on_tick = end, name, find, on_tick

    @staticmethod
    def set_ticking(end: socket.socket) -> None:
        # Not settimeout(): that reads piece by piece, and waits for the GIL after each.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, TICK_MICROSECONDS))

    def send(self, message: Any) -> None:
        body, buffers, images = io.BytesIO(), list[pickle.PickleBuffer](), list[Image.Image]()

        def name(value: Any) -> Hashable | None:
            if not isinstance(value, Image.Image):
                return self._name(value)
            images.append(value)
            return len(images) - 1

        _Pickler(body, name, buffers.append).dump(message)
        shapes = [(image.mode, image.size) for image in images]
        head = pickle.dumps((body.getvalue(), [buffer.raw().nbytes for buffer in buffers], shapes))
        self.write(LENGTH.pack(len(head)) + head)
        for buffer in buffers:
            self.write(buffer.raw())
        for image in images:
            for box in _bands(image):
                self.write(image.crop(box).tobytes())

    def receive(self) -> Any:
        body, sizes, shapes = pickle.loads(self._read(*LENGTH.unpack(self._read(LENGTH.size))))
        buffers = [self._read(size) for size in sizes]
        images = [self._read_image(mode, size) for mode, size in shapes]
        return _Unpickler(
            body, lambda key: images[key] if isinstance(key, int) else self._find(key), buffers
        ).load()

    def write(self, data: bytes | memoryview) -> None:
        self._move(memoryview(data), self._end.send)

    def read_bytes(self, size: int) -> bytes:
        """Read what `write` sent. Only for the end that does not tick."""
        data = b""
        while len(data) < size:
            if not (piece := self._end.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += piece
        return data

    def _read(self, size: int) -> memoryview:
        view = np.empty(size, np.uint8).data
        self._move(view, lambda rest: self._end.recv_into(rest, 0, socket.MSG_WAITALL))
        return view

    def _read_image(self, mode: str, size: tuple[int, int]) -> Image.Image:
        image = Image.new(mode, size, None)
        for box in _bands(image):
            shape = (image.width, box[3] - box[1])
            pixels = self._read(shape[0] * shape[1] * len(image.getbands()))
            image.paste(Image.frombytes(mode, shape, pixels), box)
        return image

    def _move(self, rest: memoryview, step: Callable[[memoryview], int]) -> None:
        while rest:
            self._on_tick()
            try:
                moved = step(rest)
            except BlockingIOError:
                continue
            except ConnectionError:
                moved = 0
            if not moved:
                raise EOFError
            rest = rest[moved:]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, name: Callable[[Any], Any], keep: Callable[[Any], None]) -> None:
        super().__init__(file, protocol=5, buffer_callback=keep)
        self._name = name

    def persistent_id(self, value: Any) -> Any:
        return None if type(value) in (int, float) else self._name(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytes, find: Callable[[Any], Any], buffers: list[memoryview]) -> None:
        super().__init__(io.BytesIO(body), buffers=buffers)
        self._find = find

    def persistent_load(self, key: Any) -> Any:
        return self._find(key)


def _bands(image: Image.Image) -> Iterator[Box]:
    rows = max(1, BAND_PIXELS // image.width)
    return ((0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows))
