"""Run a processor on a few images or frames at a time: it makes four copies of whatever it is given."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, resize
from transformers.image_utils import make_flat_list_of_images

from mmhandlers.processing.frames import PAIR

PIECE_PIXELS = 4_000_000


def in_pieces(processor: Any, check_time: Callable[[], None]) -> Any:
    """Give a copy of a processor whose pixels are rows of patches. Its results are the same."""
    pieced = copy.copy(processor)
    pieced.image_processor = _Images(processor.image_processor, check_time)
    if hasattr(processor, "video_processor"):
        pieced.video_processor = _Videos(processor.video_processor, check_time)
    return pieced


class _Pieced:
    def __init__(self, whole: Any, check_time: Callable[[], None]) -> None:
        self.whole, self.check_time = whole, check_time

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)


class _Images(_Pieced):
    def __call__(self, images: Any, **options: Any) -> Any:
        outputs = []
        for piece in _grouped(make_flat_list_of_images(images)):
            self.check_time()
            outputs.append(self.whole(piece, **options))
        names = list(outputs[0])
        return type(outputs[0])({name: _joined([each.pop(name) for each in outputs]) for name in names})


class _Videos(_Pieced):
    def __call__(self, videos: Sequence[torch.Tensor], **options: Any) -> Any:
        """`videos` are bytes, [frames, 3, height, width]."""
        # The size that it chooses may depend on a video's length, so it is first shown their shapes alone.
        output = self.whole([torch.empty(video.shape, device="meta") for video in videos], **options)
        rows = output["pixel_values_videos"] = torch.empty(output["pixel_values_videos"].shape)
        filled = 0
        for video, (_, height, width) in zip(videos, output["video_grid_thw"].tolist(), strict=True):
            for patches in self._patches(video, height * self.patch_size, width * self.patch_size):
                rows[filled : (filled := filled + len(patches))] = patches
        return output

    def _patches(self, video: torch.Tensor, height: int, width: int) -> Iterator[torch.Tensor]:
        for piece in video.split(PAIR * max(1, PIECE_PIXELS // (PAIR * video[0, 0].numel()))):
            self.check_time()
            frames = resize(piece.float(), [height, width], InterpolationMode.BICUBIC)
            output = self.whole([frames], do_resize=False, do_sample_frames=False, return_tensors="pt")
            yield output["pixel_values_videos"]


def is_large(images: Sequence[Image.Image], videos: Sequence[torch.Tensor]) -> bool:
    pixels = sum(image.width * image.height for image in images) + sum(
        video[:, 0].numel() for video in videos
    )
    return pixels > PIECE_PIXELS and (len(images) > 1 or bool(videos))


def _grouped(images: Sequence[Image.Image]) -> Iterator[list[Image.Image]]:
    """Not singly: malloc would not give the memory of small tensors back."""
    piece: list[Image.Image] = []
    for image in images:
        piece.append(image)
        if sum(each.width * each.height for each in piece) >= PIECE_PIXELS / 2:
            yield piece
            piece = []
    if piece:
        yield piece


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """Concatenate, letting go of each part once it is copied."""
    whole = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]))
    for rows in whole.split([len(part) for part in parts]):
        rows.copy_(parts.pop(0))
    return whole
