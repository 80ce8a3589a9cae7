"""Choose and size a video's frames."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from qwen_vl_utils import vision_process as qwen
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import pil_to_tensor, resize
from transformers.video_utils import VideoMetadata

from mmhandlers.errors import InputError
from mmhandlers.media import workers
from mmhandlers.media.parts import Part, Picture, Sizing, Text, Video, naming
from mmhandlers.media.video import VideoFile
from mmhandlers.processing.sizing import Size, pad_strip, shrink, snap, snap_sized

STILL_PIXELS = 512 * 512
QWEN = Sizing(fps=qwen.FPS, min_frames=qwen.FPS_MIN_FRAMES, max_frames=qwen.FPS_MAX_FRAMES)
PAIR = qwen.FRAME_FACTOR  # frames that share one set of tokens
TOKENS_AROUND_A_PAIR = 18  # at most: Qwen3-VL writes each pair's time
UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


@dataclass(frozen=True)
class Selection:
    video: Video
    indices: list[int]
    times: list[float]
    duration: float
    warnings: tuple[str, ...] = ()

    def images(self) -> Iterator[Image.Image]:
        frames, budget = self.video.frames, self.video.budget
        with naming(self.video.field):
            if not isinstance(frames, VideoFile):
                yield from (frames[index].render(None) for index in self.indices)
            elif budget is None:  # a task's own
                yield from frames.frames(self.indices)
            else:
                yield from workers.stream(budget, VideoFile.frames, frames, self.indices)

    def describe(self) -> dict[str, object]:
        return {"frames": len(self.indices), "times": [round(time, 3) for time in self.times]}


def select_frames(video: Video, usual: Sizing, multiple: int) -> Selection:
    """Evenly spaced frames from the first to the last; their number is a multiple of `multiple`."""
    frames, sizing = video.frames, video.sizing
    if not isinstance(frames, VideoFile):
        return _select_from_list(video, len(frames), multiple)
    first = bisect_left(frames.times, sizing.video_start or 0)
    times = frames.times[first : bisect_right(frames.times, sizing.video_end or math.inf)]
    if not (total := len(times)):
        raise InputError(
            f"no frame lies between 'video_start' and 'video_end'. The video lasts {frames.duration:.2f} s.",
            field=video.field,
        )
    warnings: tuple[str, ...] = ()
    if sizing.nframes:
        wanted = float(round(sizing.nframes / multiple) * multiple)
    else:
        wanted = total / frames.fps * (sizing.fps or usual.fps or 1)
        wanted = max(wanted, math.ceil((sizing.min_frames or usual.min_frames or 1) / multiple) * multiple)
        most = sizing.max_frames or usual.max_frames or total
        if int(min(wanted, total)) > most:
            warnings = (
                f"{video.field} was sampled more sparsely, to {most} frames. Set 'nframes' for more.",
            )
        wanted = min(wanted, most)
    count = max(multiple, int(min(wanted, total)) // multiple * multiple)
    indices = [first + index for index in _spread(np.asarray(times) - times[0], frames.fps, count)]
    return Selection(video, indices, [frames.times[i] for i in indices], total / frames.fps, warnings)


def _select_from_list(video: Video, total: int, multiple: int) -> Selection:
    sizing, indices, warnings = video.sizing, list(range(total)), tuple[str, ...]()
    if sizing.video_start or sizing.video_end:
        raise InputError("a list of frames has no start or end; send only those you want.", field=video.field)
    if total > (most := sizing.max_frames or total):
        count = max(multiple, most // multiple * multiple)
        indices = np.linspace(0, total - 1, count, dtype=int).tolist()  # as Qwen's embedder rounds
        warnings = (f"{video.field} was thinned from {total} frames to {count}. Set 'max_frames' for more.",)
    # That embedder also times the frames that it keeps as if there had been no others.
    places = list(range(len(indices))) if sizing.resizer == "utils" else indices
    padding, fps = -len(indices) % multiple, sizing.fps or qwen.FPS
    end = places[-1] + 1 + padding
    times = [place / fps for place in (*places, *range(end - padding, end))]
    return Selection(video, indices + indices[-1:] * padding, times, end / fps, warnings)


def _spread(times: np.ndarray, fps: float, count: int) -> list[int]:
    if np.abs(times - np.arange(len(times)) / fps).max() < 1 / fps:
        return torch.linspace(0, len(times) - 1, count).round().long().tolist()  # as qwen-vl-utils rounds
    # A variable frame rate, as in screen recordings: spread over time, not over frames.
    return (np.searchsorted(times, np.linspace(0, times[-1], count), side="right") - 1).tolist()


@dataclass(frozen=True)
class Stills:
    """How a video is shown as a row of images."""

    max_frames: int = 16
    opening: str = ""  # may name the {count} of frames, in words, and the {duration}, as H:MM:SS
    caption: str = "\nFrame at {time:.1f} s:"  # or its {number} from 1, or whole {minutes} and {seconds}
    closing: str = "\n"
    is_one_tile: bool = False  # no `max_pixels` makes a frame larger than usual, as it would be split

    def select(self, video: Video) -> Selection:
        return select_frames(video, Sizing(fps=1, min_frames=2, max_frames=self.max_frames), 1)

    def parts(self, selection: Selection) -> tuple[Part, ...]:
        """The frames as pictures, amid their wording."""
        video, times = selection.video, selection.times
        cap = video.sizing.max_pixels or STILL_PIXELS
        sizing = replace(video.sizing, max_pixels=min(cap, STILL_PIXELS) if self.is_one_tile else cap)
        duration = timedelta(seconds=int(selection.duration))
        parts: list[Part] = [Text(self.opening.format(count=_in_words(len(times)), duration=duration))]
        for number, (time, frame) in enumerate(zip(times, selection.images(), strict=True), start=1):
            minutes, seconds = divmod(int(time), 60)
            parts += [
                Text(self.caption.format(number=number, time=time, minutes=minutes, seconds=seconds)),
                Picture.of(shrink(frame, sizing.max_pixels), video.field, sizing),
            ]
        return tuple(part for part in (*parts, Text(self.closing)) if part != Text(""))


def _in_words(number: int) -> str:
    """Spell a number below a hundred."""
    if number < 20:
        return UNITS.split()[number]
    tens, units = divmod(number, 10)
    return f"{TENS.split()[tens - 2]}-{_in_words(units)}".removesuffix("-zero") if tens < 10 else str(number)


@dataclass(frozen=True)
class QwenClip:
    """A video sized by the rule of qwen-vl-utils, whose cost is known before it is decoded."""

    selection: Selection
    step: int
    cap: int | None = None  # on top of the video's own sizing

    @property
    def pairs(self) -> int:
        return len(self.selection.indices) // PAIR

    @property
    def is_final(self) -> bool:
        """Whether the processor must leave the size as it is."""
        sizing = self.selection.video.sizing
        return bool(self.cap or sizing.max_pixels or sizing.resizer == "utils")

    @property
    def size(self) -> Size:
        video, area = self.selection.video, self.step**2
        sizing = video.sizing
        caps = [cap for cap in (sizing.max_pixels, self.cap) if cap]
        if sizing.resized_width and sizing.resized_height:
            return snap(
                (sizing.resized_width, sizing.resized_height), self.step, None, min(caps, default=None)
            )
        least = sizing.min_pixels or qwen.VIDEO_MIN_TOKEN_NUM * area
        total = sizing.total_pixels or qwen.MODEL_SEQ_LEN * area * 0.9
        most = max(min(qwen.VIDEO_MAX_TOKEN_NUM * area, int(total / self.pairs)), int(least * 1.05))
        return snap(self._source_size, self.step, least, min([most, *caps]))

    @property
    def tokens(self) -> int:
        width, height = self.size
        return self.pairs * (width * height // self.step**2 + TOKENS_AROUND_A_PAIR)

    @cached_property
    def _source_size(self) -> Size:
        frames = self.selection.video.frames
        return (
            frames.size
            if isinstance(frames, VideoFile)
            else self._prepared(next(self.selection.images())).size
        )

    def _prepared(self, frame: Image.Image) -> Image.Image:
        frame, video = pad_strip(frame), self.selection.video
        if isinstance(video.frames, VideoFile):
            return frame
        # qwen-vl-utils first resizes each frame of a list as an image, in steps twice as large.
        return frame.resize(snap_sized(frame.size, 2 * self.step, video.sizing))

    def pixels(self) -> torch.Tensor:
        """Decode to bytes, [frames, 3, height, width]. Frames are shrunk as they arrive."""
        shape = list(self.size[::-1])
        frames = (pil_to_tensor(self._prepared(frame)) for frame in self.selection.images())
        return torch.stack([resize(frame, shape, InterpolationMode.BICUBIC) for frame in frames])

    def metadata(self) -> VideoMetadata:
        """The processors take a frame's time to be index / fps, so count in seconds."""
        selection = self.selection
        return VideoMetadata(total_num_frames=selection.duration, fps=1, frames_indices=list(selection.times))
