"""What is measured. Every round has its own texts and media, except where repetition is the workload."""

import io
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import soundfile
from PIL import Image

INSTRUCTION = (
    "Represent this retail product for multimodal fashion, beauty, and home catalog retrieval. "
    "Preserve product identity, category, materials, visible design details, structure, color nuance, "
    "and style-relevant attributes."
)
COLOURS = [
    "red",
    "navy",
    "olive",
    "cream",
    "black",
    "teal",
    "grey",
    "pink",
    "brown",
    "white",
    "gold",
    "green",
]
MATERIALS = ["wool", "leather", "linen", "oak", "steel", "cotton", "glass", "silk", "rubber", "brass"]
THINGS = ["coat", "boot", "lamp", "chair", "scarf", "bag", "clock", "table", "hat", "bowl", "belt", "rug"]
QUESTIONS = [
    "Where would a {} fit into this, and why?",
    "Describe how this differs from a {}.",
    "Explain what a {} has in common with this.",
    "Tell me in detail whether there is a {}.",
    "Write a caption that mentions a {}.",
]
STORY = "Write a long story about a {} {} {}."
PRODUCT = "{} {} {} with {} {} trim, size {}"
PHOTO_SIZE = (640, 480)
CLIP_SECONDS = 10


@dataclass(frozen=True)
class Case:
    """One request. An item is {"text"} and perhaps "image", "audio" or "pdf" as bytes."""

    items: list[dict]
    max_new_tokens: int = 0  # none: embed the items
    earlier: "Case | None" = None  # sent before, and not timed
    from_many_clients: bool = False  # each item is a request of its own, and all are sent at once


@dataclass(frozen=True)
class Workload:
    title: str
    make: Callable[["Maker"], Case]
    task: str = "chat"
    models: tuple[str, ...] = field(default=())  # empty: every model that has the task


class Maker:
    def __init__(self, seed: str, medium: str) -> None:
        self.random = random.Random(seed)
        self.medium = medium

    def picture(self, size: tuple[int, int]) -> Image.Image:
        return Image.frombytes("RGB", (16, 12), self.random.randbytes(576)).resize(size)

    def media(self) -> dict:
        file = io.BytesIO()
        if self.medium == "image":
            self.picture(PHOTO_SIZE).save(file, "JPEG")
        else:
            notes = np.repeat([self.random.uniform(100, 2000) for _ in range(4 * CLIP_SECONDS)], 4000)
            soundfile.write(file, 0.3 * np.sin(2 * np.pi * np.cumsum(notes) / 16_000), 16_000, format="WAV")
        return {self.medium: file.getvalue()}

    def pdf(self, count: int) -> dict:
        file = io.BytesIO()
        first, *rest = (self.picture((612, 792)) for _ in range(count))
        first.save(file, "PDF", save_all=True, append_images=rest)
        return {"pdf": file.getvalue(), "text": "Text Recognition:"}

    def words(self, template: str, *groups: list) -> dict:
        return {"text": template.format(*map(self.random.choice, groups))}

    def product(self) -> dict:
        return self.words(PRODUCT, COLOURS, MATERIALS, THINGS, COLOURS, MATERIALS, list(range(10)))

    def story(self) -> dict:
        return self.words(STORY, COLOURS, MATERIALS, THINGS)

    def questions(self, count: int) -> list[dict]:
        media = self.media()
        return [media | self.words(question, THINGS) for question in self.random.sample(QUESTIONS, count)]

    def follow_up(self) -> Case:
        first, second = self.questions(2)
        return Case([second], 7, earlier=Case([first], 7))


CPU = {
    "texts": Workload(
        "32 product texts in a batch", lambda m: Case([m.product() for _ in range(32)]), "embed"
    ),
    "text": Workload("one product text", lambda m: Case([m.product()]), "embed"),
    "follow-up": Workload("a follow-up on media already sent, 7 tokens", Maker.follow_up),
    "questions": Workload("five questions on new media, 7 tokens each", lambda m: Case(m.questions(5), 7)),
    "batch": Workload("eight generations of 24 tokens", lambda m: Case([m.story() for _ in range(8)], 24)),
    "stream": Workload("one stream of 64 tokens", lambda m: Case([m.story()], 64)),
    "new": Workload("new media and 64 tokens", lambda m: Case(m.questions(1), 64)),
}
GPU = {
    "long-stream": Workload("one stream of 512 tokens", lambda m: Case([m.story()], 512)),
    "pdf": Workload(
        "a 16-page PDF, 512 tokens a page", lambda m: Case([m.pdf(16)], 512), "ocr", ("glm-ocr",)
    ),
    "clients": Workload(
        "64 clients, 128 tokens each",
        lambda m: Case([m.story() for _ in range(64)], 128, from_many_clients=True),
    ),
    "products": Workload(
        "64 products with images", lambda m: Case([m.media() | m.product() for _ in range(64)]), "embed"
    ),
}


def corpus() -> str:
    """Every word that a prompt can hold, so that the random models' tokenizers give each one token."""
    fixed = "You are a helpful assistant. Text Recognition: Audio 0 1 2 3 4 5 6 7 8 9"
    return " ".join([INSTRUCTION, STORY, PRODUCT, fixed, *QUESTIONS, *COLOURS, *MATERIALS, *THINGS])
