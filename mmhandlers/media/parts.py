"""What a conversation is made of, before and after its media are loaded."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from PIL import Image

from mmhandlers.errors import InputError
from mmhandlers.media.video import VideoFile

Kind = Literal["image", "audio", "video", "file"]


@dataclass(frozen=True)
class Sizing:
    """How large an image or a video should reach the model. None leaves it to the model."""

    max_pixels: int | None = None
    min_pixels: int | None = None
    max_side: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None
    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    total_pixels: int | None = None
    video_start: float | None = None  # seconds
    video_end: float | None = None
    # For Qwen-VL, whose recipes resize with qwen-vl-utils, with the processor, or with one after the other.
    resizer: Literal["both", "utils", "processor"] = "both"


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reference:
    """Media that a request names, not yet read. A task never sees one."""

    kind: Kind
    source: Any  # text, bytes, a PIL image, bare samples, or a list of frames
    field: str
    sizing: Sizing = Sizing()
    pages: str | None = None
    password: str | None = None
    sample_rate: int | None = None
    warnings: tuple[str, ...] = ()  # about how it was named


@dataclass(frozen=True)
class Picture:
    """An image, or one page of a document. It is decoded only when `render` is called."""

    render: Callable[[int | None], Image.Image]  # takes a pixel count that a page need not exceed
    field: str
    sizing: Sizing = Sizing()
    page: int | None = None
    identity: Hashable | None = None  # equal for equal content; None when it is not known

    @classmethod
    def of(cls, image: Image.Image, field: str = "image", sizing: Sizing | None = None) -> "Picture":
        """Wrap an RGB image that is already in memory."""
        return cls(lambda _: image, field, sizing or Sizing())


@dataclass(frozen=True, eq=False)
class Audio:
    samples: np.ndarray  # mono float32
    rate: int
    field: str
    start: float = 0.0  # seconds into the recording that was sent

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def end(self) -> float:
        return self.start + self.seconds

    def between(self, first: int, stop: int) -> "Audio":
        """A stretch, given in samples."""
        return Audio(self.samples[first:stop], self.rate, self.field, self.start + first / self.rate)


@dataclass(frozen=True)
class Video:
    frames: VideoFile | tuple[Picture, ...]
    field: str
    sizing: Sizing = Sizing()


Part = Text | Picture | Audio | Video | Reference
P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]


Messages = tuple[Message, ...]


def parts_of(messages: Messages, kind: type[P]) -> list[P]:
    """Every part of one type, in the conversation's order."""
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


def replace_parts(messages: Messages, replacement: Callable[[Part], tuple[Part, ...]]) -> Messages:
    """The same conversation with each part swapped for none, one or several."""
    return tuple(
        Message(message.role, tuple(new for part in message.parts for new in replacement(part)))
        for message in messages
    )


@contextmanager
def naming(field: str) -> Iterator[None]:
    """Say which field of the request a decoder's complaint is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{error}", field=field) from None
