"""Character error rate of an OCR model on born-digital PDFs, against their own text layer.

    python -m benchmarks.ocr_accuracy --model ibm-granite/granite-docling-258M article.pdf invoice.pdf

Markdown marks and runs of white space are removed from both sides. Reading order counts in the error rate,
and not in the share of words found.
"""

import argparse
import html
import re
import time
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pypdfium2

from mmhandlers import EndpointHandler

MARKS = re.compile(r"<!--.*?-->|[#|*\u2022\uf0b7]|(?<!\S)-+(?!\S)")


def plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", html.unescape(text)).translate(
        {0x2019: "'", 0x201C: '"', 0x201D: '"'}
    )
    return " ".join(MARKS.sub(" ", text).split())


def edit_distance(first: str, second: str) -> int:
    letters, steps = np.array(list(second)), np.arange(len(second) + 1)
    row = steps
    for index, letter in enumerate(first, start=1):
        row = np.concatenate([[index], np.minimum(row[1:] + 1, row[:-1] + (letters != letter))])
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


def score(text: str, truth: str) -> str:
    text, truth = plain(text), plain(truth)
    read, words = (Counter(re.findall(r"\w+", each)) for each in (text, truth))
    rate, found = edit_distance(text, truth) / len(truth), (read & words).total() / words.total()
    return f"{len(truth)} characters, {rate:.1%} wrong, {found:.1%} of words found"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--show", action="store_true", help="print each page's Markdown")
    options = parser.parse_args()
    handler = EndpointHandler(options.model, task="ocr", request_timeout=7200)
    for file in options.files:
        began = time.perf_counter()
        (reply,) = handler({"inputs": file.read_bytes()})
        print(f"{file.name}: {time.perf_counter() - began:.0f} s", *reply.get("warnings", ()))
        for page, source in zip(reply["pages"], pypdfium2.PdfDocument(file), strict=True):
            truth = source.get_textpage().get_text_bounded()
            print(f"  page {page['page']}: {score(page['text'], truth)}, {page['finish_reason']}", flush=True)
            if options.show:
                print(page["text"])


if __name__ == "__main__":
    main()
