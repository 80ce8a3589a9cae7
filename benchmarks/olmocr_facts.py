"""Score an OCR model on the pass-or-fail facts of olmOCR's public sample, with and without the check.

    python -m benchmarks.olmocr_facts --model ibm-granite/granite-docling-258M olmocr/bench/sample_data

The folder is in the repository allenai/olmocr. Its own scorer renders formulas to compare them; here their
LaTeX must agree, but for spaces and braces, so the figure is not comparable with published ones.
"""

import argparse
import html
import json
import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

import regex

from mmhandlers import EndpointHandler
from mmhandlers.processing.reading import Reader
from mmhandlers.tasks.ocr.blocks import blocks_in
from mmhandlers.tasks.ocr.tables import Table

WAYS = {
    "Unchecked": {"verify": False, "rotate": 0},
    "Default": {},
    "Without headers and footers": {"headers": False, "footers": False},
}
SIGNS = str.maketrans("‘’‚“”„–—‑‒−", "'''\"\"\"-----")  # noqa: RUF001
NEIGHBOURS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


def plain(text: str) -> str:
    text = re.sub(r"\*\*|</?[bi]>", "", re.sub(r"<br/?>", " ", html.unescape(text)))
    return " ".join(unicodedata.normalize("NFC", text).translate(SIGNS).split())


def places(fact: dict, name: str, text: str) -> list[int]:
    flags = 0 if fact.get("case_sensitive", True) else regex.IGNORECASE
    pattern = f"(?:{regex.escape(plain(fact[name]))}){{e<={fact.get('max_diffs', 0)}}}"
    return [found.start() for found in regex.finditer(pattern, text, flags)]


def formula(latex: str) -> str:
    return re.sub(r"\\(left|right|operatorname|mathrm)\b|\\[,;! ]|[\s{}]", "", latex)


def holds_in_table(fact: dict, rows: list[list[str]]) -> bool:
    cells = {(y, x): plain(cell) for y, row in enumerate(rows) for x, cell in enumerate(row)}
    for (y, x), cell in cells.items():
        around = {name: [cells.get((y + down, x + across))] for name, (down, across) in NEIGHBOURS.items()}
        around["top_heading"] = [cells[above, x] for above in range(min(y, 3))]
        around["left_heading"] = [cells[y, 0]] if x else []
        if cell == plain(fact["cell"]) and all(
            plain(fact[name]) in around[name] for name in around if name in fact
        ):
            return True
    return False


def holds(fact: dict, markdown: str) -> bool:
    text = plain(markdown)[-fact.get("last_n", 0) :]
    if fact["type"] in ("present", "absent"):
        return bool(places(fact, "text", text)) == (fact["type"] == "present")
    if fact["type"] == "order":
        return min(places(fact, "before", text), default=len(text)) < max(
            places(fact, "after", text), default=0
        )
    if fact["type"] == "math":
        return formula(fact["math"]) in formula(html.unescape(markdown))
    tables = (block.text for block in blocks_in(markdown, Reader(), None) if block.type == "table")
    return any(holds_in_table(fact, Table.read(table).rows) for table in tables)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.olmocr_facts", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    options = parser.parse_args()
    pages, totals = defaultdict(list), Counter()
    for fact in map(json.loads, filter(None, (options.folder / "dataset.jsonl").read_text().splitlines())):
        pages[fact["pdf"], fact["page"]].append(fact)
        totals[fact["type"]] += 1
    handler = EndpointHandler(options.model, task="ocr", request_timeout=7200)
    items = [{"image": (options.folder / "pdfs" / name).read_bytes(), "pages": page} for name, page in pages]
    print(
        f"| | {' | '.join(f'{kind} ({count})' for kind, count in totals.items())} | All ({totals.total()}) |"
    )
    for way, settings in WAYS.items():
        replies = handler({"inputs": items, **settings})
        passed = Counter(
            fact["type"]
            for facts, reply in zip(pages.values(), replies, strict=True)
            for fact in facts
            if holds(fact, reply.get("generated_text", ""))
        )
        print(
            f"| {way} | {' | '.join(str(passed[kind]) for kind in totals)} | {passed.total()} |", flush=True
        )


if __name__ == "__main__":
    main()
