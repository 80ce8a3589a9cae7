"""Cut a page into regions with PP-DocLayoutV3, and read each with the prompt for its kind."""

import re
from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmhandlers.media.boxes import WHOLE, Box
from mmhandlers.processing.jobs import Generation, Predict, Prediction
from mmhandlers.tasks.ocr.asking import Asker, all_of
from mmhandlers.tasks.ocr.blocks import BULLET, FIGURE, Block, blocks_in, text_of
from mmhandlers.tasks.ocr.sheet import Sheet

HELPER = "layout"
OUTPUTS = ("logits", "pred_boxes", "order_logits")
# The thresholds are those of the GLM-OCR SDK, whose published score rests on them.
LOWEST_SCORE = 0.3
SAME_LABEL_OVERLAP, OTHER_LABEL_OVERLAP = 0.6, 0.98
INSIDE = 0.8
PAGE_FILLING = {"portrait": 0.93, "landscape": 0.82}
# The checkpoint's own `id2label` gives several of them one name.
LABELS = (
    "abstract", "algorithm", "aside_text", "chart", "content", "display_formula", "doc_title", "figure_title",
    "footer", "footer_image", "footnote", "formula_number", "header", "header_image", "image",
    "inline_formula", "number", "paragraph_title", "reference", "reference_content", "seal", "table", "text",
    "vertical_text", "vision_footnote",
)  # fmt: skip
TYPES = {
    "doc_title": "title",
    "paragraph_title": "heading",
    "figure_title": "caption",
    "table": "table",
    **dict.fromkeys(("display_formula", "inline_formula", "formula"), "formula"),
    **dict.fromkeys(("footnote", "vision_footnote"), "footnote"),
    **dict.fromkeys(("image", "chart"), "figure"),
    **dict.fromkeys(("header", "header_image"), "header"),
    **dict.fromkeys(("footer", "footer_image"), "footer"),
}
PICTURES = ("image", "chart", "header_image", "footer_image")
MARKS = {"title": "# ", "heading": "## "}


class Region(NamedTuple):
    label: str
    box: Box  # in fractions of the page

    @property
    def type(self) -> str:
        if self.label == "number":  # of the page
            return "header" if self.box.top < 0.5 else "footer"
        return TYPES.get(self.label, "text")


def read_regions(sheet: Sheet, asker: Asker) -> Generator[Any, Any, tuple[list[Block], list[Generation]]]:
    """Give the page's blocks in reading order, and the answers that they came from; none without text."""
    (prediction,) = yield [Predict(HELPER, sheet.source, OUTPUTS)]
    regions = regions_in(prediction, "portrait" if sheet.box.height >= sheet.box.width else "landscape")
    boxes = {region: region.box.scaled(sheet.box.width, sheet.box.height) for region in regions}
    written = [region for region in regions if region.label not in PICTURES]
    if not written:
        return [], []
    modes = [region.type if region.type in ("table", "formula") else "text" for region in written]
    results = yield [
        asker.crop_job(sheet, boxes[each], mode)[0] for each, mode in zip(written, modes, strict=True)
    ]
    answers = dict(zip(written, all_of(results), strict=True))
    blocks: list[Block] = []
    for region, box in boxes.items():
        if region in answers:
            _add(blocks, region, Block(region.type, _plain(answers[region].text, asker, box), box))
        else:
            blocks.append(Block(region.type, FIGURE if region.type == "figure" else "", box))
    return blocks, results


def regions_in(prediction: Prediction, shape: str) -> list[Region]:
    logits, centres, order = (prediction.outputs[name].astype(float) for name in OUTPUTS)
    names = dict(enumerate(LABELS)) if logits.shape[1] == len(LABELS) else prediction.labels
    scores, precedes = _sigmoid(logits), np.triu(_sigmoid(order), 1)
    lateness = precedes.sum(axis=0) + np.triu(1 - precedes, 1).sum(axis=1)
    kept: dict[Region, float] = {}
    for flat in np.argsort(-scores, axis=None)[: len(scores)]:
        query, label = divmod(int(flat), scores.shape[1])
        x, y, width, height = centres[query].tolist()
        region = Region(names[label], Box(x, y, x, y).grown(width / 2, height / 2).clipped(WHOLE))
        is_sound = scores[query, label] >= LOWEST_SCORE and min(region.box.width, region.box.height) > 1e-3
        if is_sound and not any(_repeats(region, other) for other in kept):
            kept[region] = lateness[query]
    found = [each for each in kept if each.label != "image" or each.box.area <= PAGE_FILLING[shape]]
    if any(each.label == "reference_content" for each in found):  # `reference` only wraps these
        found = [each for each in found if each.label != "reference"]
    return sorted((each for each in found if not _is_part_of_another(each, found)), key=kept.__getitem__)


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(values / 2)) / 2


def _repeats(region: Region, other: Region) -> bool:
    shared = region.box.clipped(other.box).area
    limit = SAME_LABEL_OVERLAP if region.label == other.label else OTHER_LABEL_OVERLAP
    return shared >= limit * (region.box.area + other.box.area - shared)


def _is_part_of_another(region: Region, others: list[Region]) -> bool:
    return region.label not in ("image", "chart", "seal") and any(
        other.box.area > region.box.area and region.box.share_in(other.box) >= INSIDE for other in others
    )


def _plain(answer: str, asker: Asker, box: Box) -> str:
    return text_of(blocks_in(answer, asker.reader, box)) if asker.reader.to_markdown else answer.strip()


def _add(blocks: list[Block], region: Region, block: Block) -> None:
    """Append a block, with the marks of its type."""
    text = block.text
    if region.label == "formula_number" and blocks and blocks[-1].type == "formula" and blocks[-1].text:
        formula = blocks.pop()
        tag = rf" \tag{{{text.strip('()（） ')}}}"  # noqa: RUF001
        box = Box.around(filter(None, (formula.box, block.box)))
        return blocks.append(
            replace(formula, text=f"{formula.text.removesuffix('$$').rstrip()}{tag}\n$$", box=box)
        )
    if text and block.type == "formula":
        text = "$$\n{}\n$$".format(re.sub(r"\A(\$\$?|\\\[)\s*|\s*(\$\$?|\\\])\Z", "", text))
    elif text and block.type in MARKS:
        text = MARKS[block.type] + " ".join(re.sub(r"\A#+ ", "", text).split())
    elif block.type == "text":
        text = BULLET.sub("- ", text) + "\n```" * (len(re.findall(r"^```", text, re.MULTILINE)) % 2)
    blocks.append(replace(block, text=text))
