"""Turn a conversation's references into pictures, audio and video, side by side."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PIL import Image

from mmhandlers.errors import InputError, MediaError
from mmhandlers.media import workers
from mmhandlers.media.ahead import map_ahead
from mmhandlers.media.audio import Sound, convert_samples, decode_audio
from mmhandlers.media.budget import Budget
from mmhandlers.media.documents import open_document
from mmhandlers.media.listening import EVERYTHING, Listening
from mmhandlers.media.parts import (
    Audio,
    Messages,
    Part,
    Picture,
    Reference,
    Video,
    naming,
    parts_of,
    replace_parts,
)
from mmhandlers.media.sniff import detect_kind, image_format, is_pdf
from mmhandlers.media.sources import read_source
from mmhandlers.media.video import open_video

SIDE_BY_SIDE = 8  # mostly waiting on the network, so more than there are cores
MOST_CHANNELS = 16  # to hear one by one; the file is decoded for each


@dataclass(frozen=True)
class Intake:
    """The media that a model can use."""

    kinds: tuple[str, ...]
    sample_rate: int = 16_000
    as_viewed: bool = True  # False keeps the pixels that existing indexes were made from, and warns instead


def kind_of(data: bytes, budget: Budget) -> str:
    """Tell what a file is. Where that takes FFmpeg, it is asked in a worker."""
    if is_pdf(data) or image_format(data):
        return detect_kind(data)
    return workers.call(budget, detect_kind, data)


class Loader:
    """Loads the media of one item, and collects what it has to say about them in `warnings`."""

    def __init__(
        self, intake: Intake, budget: Budget, listening: Listening = EVERYTHING, list_pages: str | None = None
    ) -> None:
        """`list_pages` is the item's own `pages`, for a task that also lets it count a list of images."""
        self.intake = intake
        self.budget = budget
        self.listening = listening
        self.list_pages = list_pages
        self.warnings: list[str] = []

    def load(self, messages: Messages) -> Messages:
        references = parts_of(messages, Reference)
        for reference in references:  # before anything is fetched
            self.warnings += reference.warnings
            if reference.kind != "file":
                with naming(reference.field):
                    self._check_usable(reference.kind)
        loaded = map_ahead(self._load, references, SIDE_BY_SIDE)
        return replace_parts(messages, lambda part: next(loaded) if isinstance(part, Reference) else (part,))

    def _check_usable(self, kind: str) -> None:
        if kind not in self.intake.kinds:
            usable = " and ".join(self.intake.kinds)
            raise InputError(f"this model cannot use {kind} input; it takes {usable} input.")

    def _load(self, reference: Reference) -> tuple[Part, ...]:
        with naming(reference.field):
            self.budget.check_time()
            source = reference.source
            if isinstance(source, list | np.ndarray):
                if reference.kind == "audio":
                    return (self._samples(reference, source),)
                frames = map_ahead(partial(self._frame, reference), source, SIDE_BY_SIDE)
                return (Video(tuple(frames), reference.field, reference.sizing, self.budget),)
            if isinstance(source, Image.Image):
                return self._pictures(reference, source)
            return self._file(reference, read_source(source, self.budget))

    def _file(self, reference: Reference, data: bytes) -> tuple[Part, ...]:
        kind = self._kind_of(data) if reference.kind == "file" else reference.kind
        if kind == "audio":
            return self._recordings(reference, data)
        if kind == "video":
            video = workers.call(self.budget, open_video, data, self.budget, self.intake.as_viewed)
            self.warnings += [f"{reference.field} {warning}" for warning in video.warnings]
            return (Video(video, reference.field, reference.sizing, self.budget),)
        return self._pictures(reference, data)

    def _recordings(self, reference: Reference, data: bytes) -> tuple[Audio, ...]:
        decode = partial(decode_audio, data, self.budget, self.intake.sample_rate)
        if not self.listening.separate:
            return (self._audio(reference, decode(self.listening)),)
        first = decode(replace(self.listening, channel=1))
        if first.channels > MOST_CHANNELS:
            raise MediaError(f"it has more than {MOST_CHANNELS} channels. Choose one with 'channel'.")
        self.budget.check("seconds", (first.channels - 1) * len(first.samples) / self.intake.sample_rate)
        others = (decode(replace(self.listening, channel=each)) for each in range(2, first.channels + 1))
        return tuple(self._audio(reference, each, number) for number, each in enumerate([first, *others], 1))

    def _kind_of(self, data: bytes) -> str:
        kind = kind_of(data, self.budget)
        if kind == "document":
            kind = "image"
        elif kind == "video" and "audio" in self.intake.kinds:
            kind = "audio"  # its sound track
        self._check_usable(kind)
        return kind

    def _samples(self, reference: Reference, samples: Sequence[float] | np.ndarray) -> Audio:
        if reference.sample_rate is None:
            raise MediaError("bare samples do not tell their rate; add 'sample_rate'.")
        rate = self.intake.sample_rate
        return self._audio(
            reference, convert_samples(samples, reference.sample_rate, self.budget, rate, self.listening)
        )

    def _audio(self, reference: Reference, sound: Sound, channel: int = 1) -> Audio:
        self.warnings += [f"{reference.field} {warning}" for warning in sound.warnings]
        return Audio(
            sound.samples, self.intake.sample_rate, reference.field, sound.start, channel, self.budget
        )

    def _frame(self, reference: Reference, source: str | bytes | Image.Image) -> Picture:
        data = source if isinstance(source, Image.Image) else read_source(source, self.budget)
        frame, *others = self._pictures(reference, data)
        if others:
            raise MediaError("a frame is a document of several pages; send one image per frame.")
        return frame

    def _pictures(self, reference: Reference, data: bytes | Image.Image) -> tuple[Picture, ...]:
        document = open_document(
            data,
            self.budget,
            pages=reference.pages,
            password=reference.password,
            as_viewed=self.intake.as_viewed,
            is_listed=reference.pages == self.list_pages,
        )
        if document.animated:
            self.warnings.append(f"{reference.field} is an animation; only its first frame was used.")
        self.warnings += [f"{reference.field} {warning}" for warning in document.warnings]
        digest = hashlib.sha256(data).digest() if isinstance(data, bytes) else None
        return tuple(
            Picture(
                partial(document.render, number),
                reference.field,
                reference.sizing,
                page=number if document.paged else None,
                identity=digest and (digest, number, self.intake.as_viewed),
                pixels=document.pixels,
                budget=self.budget,
                render_with_words=document.render_with_words and partial(document.render_with_words, number),
            )
            for number in document.numbers
        )
