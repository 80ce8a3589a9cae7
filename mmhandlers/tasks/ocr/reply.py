"""Number an item's pages, and make its reply from what was read on them."""

from collections import defaultdict
from itertools import groupby
from typing import Any

from mmhandlers.errors import DeadlineError, MMHandlersError
from mmhandlers.media.documents import select_pages
from mmhandlers.media.parts import Picture, naming, parts_of
from mmhandlers.payload.request import Item
from mmhandlers.tasks.base import in_band
from mmhandlers.tasks.ocr.blocks import text_of
from mmhandlers.tasks.ocr.options import OcrOptions
from mmhandlers.tasks.ocr.page import Page
from mmhandlers.tasks.ocr.tables import with_tables_joined

Numbered = list[tuple[int, Picture]]
EACH_FILES_FIRST = "1"  # as `pages`, it has always kept every image of a list


def numbered(item: Item[OcrOptions]) -> Numbered:
    """List the pages to read. In a list of images, `pages` counts the images."""
    pictures, pages = parts_of(item.messages, Picture), (item.options.pages or "").strip()
    budget = pictures[0].budget
    if pages in ("", EACH_FILES_FIRST) or budget is None or any(picture.page for picture in pictures):
        return [(picture.page or number, picture) for number, picture in enumerate(pictures, start=1)]
    with naming("pages"):
        return [(number, pictures[number - 1]) for number in select_pages(pages, len(pictures), budget)]


def document_reply(
    item: Item[OcrOptions], pages: Numbered, outcomes: list[Page | MMHandlersError]
) -> dict[str, Any]:
    options = item.options
    entries, late, warnings = [], [], []
    for (number, picture), page in zip(pages, outcomes, strict=True):
        if isinstance(page, DeadlineError):
            late.append((number, picture))
        elif isinstance(page, MMHandlersError):
            entries.append({"page": number, "text": "", "finish_reason": "error", **in_band(page)})
            warnings.append(f"Page {number} could not be read.")
        else:
            entries.append(_entry(number, picture, page, options))
            warnings += page.warnings
    read = [page for page in outcomes if isinstance(page, Page)]
    text = (
        _joined(pages, outcomes, options) if options.join_tables else "\n\n".join(page.text for page in read)
    )
    reply: dict[str, Any] = {"generated_text": text}
    is_document = len(parts_of(item.messages, Picture)) > 1 or pages[0][1].page
    if is_document or read[0].shape or "verify" in options.model_fields_set:
        reply["pages"] = entries
    if not is_document and read[0].rotation:
        reply["rotation"] = read[0].rotation
    if late:
        reply["remaining_pages"], advice = _remaining(pages, late)
        warnings.append(f"Time ran out. {advice}")
    if options.details:
        reply["finish_reason"] = next(
            (page.finish_reason for page in read if page.finish_reason != "stop"), "stop"
        )
    return reply | {"warnings": warnings}


def _entry(number: int, picture: Picture, page: Page, options: OcrOptions) -> dict[str, Any]:
    entry = {"page": number, "text": page.text, "finish_reason": page.finish_reason}
    # Clients compare the pages of a scan with what they have always been, so those get no key that is empty.
    is_asked = options.details or page.shape or not options.model_fields_set.isdisjoint(("verify", "rotate"))
    is_told = picture.render_with_words or is_asked or page.rotation
    if is_told:
        entry |= {"coverage": page.coverage and round(page.coverage, 3), "rotation": page.rotation}
    return entry | ({"from_text_layer": page.filled} if page.filled else {}) | page.shape


def _joined(pages: Numbered, outcomes: list[Page | MMHandlersError], options: OcrOptions) -> str:
    """The text with its tables joined, over pages that follow each other."""
    read = [
        (number, page) for (number, _), page in zip(pages, outcomes, strict=True) if isinstance(page, Page)
    ]
    runs = groupby(enumerate(read), lambda pair: pair[1][0] - pair[0])
    blocks = (block for _, run in runs for block in with_tables_joined([page.blocks for _, (_, page) in run]))
    return text_of(block for block in blocks if block.type not in options.left_out)


def _remaining(pages: Numbered, late: Numbered) -> tuple[str, str]:
    """Give the pages that were not read, and how to ask for them."""
    ranges = _ranges([number for number, _ in late])
    if not any(picture.page for _, picture in pages):
        ranges = "1-1" if ranges == EACH_FILES_FIRST else ranges
    elif len({picture.field for _, picture in pages}) > 1:  # each file counts its own pages
        files = defaultdict(list)
        for _, picture in late:
            files[picture.field].append(picture.page or 1)
        listed = "; ".join(
            f"{field} with 'pages': \"{_ranges(numbers)}\"" for field, numbers in files.items()
        )
        return ranges, f"For the rest, send each of these again by itself: {listed}."
    return ranges, f"Send the document again with 'pages': \"{ranges}\" for the rest."


def _ranges(numbers: list[int]) -> str:
    """[1, 2, 3, 7] is "1-3,7"."""
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
