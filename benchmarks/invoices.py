"""Count the amounts that an OCR model keeps on invoices, each in its own layout and with hidden text.

python -m benchmarks.invoices --model ibm-granite/granite-docling-258M
"""

import argparse
import random
import re
from collections import Counter

from mmhandlers import EndpointHandler
from tests.media.pdfs import pdf

GOODS = (
    "Oak shelf", "Brass hinge", "Wood screws", "Linseed oil", "Drawer slide", "Pine batten", "Wall bracket",
    "Sanding disc", "Corner clamp", "Dowel pack", "Edge banding", "Cabinet knob", "Felt pads", "Wood glue",
)  # fmt: skip
HIDDEN = ("7777.01", "7777.02", "7777.03", "7777.04")
DIGIT, POINT = 0.556, 0.278  # widths in Helvetica


class Invoice:
    def __init__(self, seed: int, size: tuple[int, int] = (612, 792), comma: bool = False) -> None:
        self.random, self.size, self.comma = random.Random(seed), size, comma
        self.amounts: list[str] = []
        self.content = b""
        for style, y, amount in zip((b"1 g", b"3 Tr", b"", b""), (60, 75, 90, -40), HIDDEN, strict=True):
            self.content += b"q %s BT /H 9 Tf 20 %d Td (Refund %s) Tj ET Q " % (style, y, amount.encode())
        self.shade(15, 85, 100, 16, 1)

    def text(self, x: float, y: float, words: str, points: float = 10) -> None:
        self.content += b"BT /H %g Tf %g %g Td (%s) Tj ET " % (points, x, y, words.encode())

    def lines(self, x: float, y: float, *lines: str) -> None:
        for number, line in enumerate(lines):
            self.text(x, y - 13 * number, line)

    def amount(self, right: float, y: float, cents: int, points: float = 10) -> None:
        written = f"{cents / 100:,.2f}".translate({44: 46, 46: 44} if self.comma else {})
        self.amounts.append(written)
        self.text(right - points * sum(DIGIT if c.isdigit() else POINT for c in written), y, written, points)

    def shade(self, x: float, y: float, width: float, height: float, grey: float) -> None:
        self.content += b"q %g g %g %g %g %g re f Q " % (grey, x, y, width, height)

    def rows(self, count: int, top: float, step: float, columns: tuple[int, ...], points: float = 10) -> int:
        """Write a table of goods, and give their sum."""
        for x, heading in zip(columns, ("Item", "Qty", "Price", "Amount"), strict=True):
            self.text(x if x in columns[:2] else x - 3.4 * points, top, heading, points)
        total = 0
        for row in range(count):
            y, quantity = top - step * (row + 1), self.random.randint(1, 12)
            price = self.random.randint(90, 19_000)
            self.text(columns[0], y, GOODS[row % len(GOODS)], points)
            self.text(columns[1], y, str(quantity), points)
            self.amount(columns[2], y, price, points)
            self.amount(columns[3], y, price * quantity, points)
            total += price * quantity
        return total

    def totals(self, left: float, right: float, y: float, net: int, step: float = 16) -> None:
        for row, (name, cents) in enumerate(
            {"Subtotal": net, "Tax": net // 5, "Total": net + net // 5}.items()
        ):
            self.text(left, y - step * row, name)
            self.amount(right, y - step * row, cents)

    def file(self) -> bytes:
        return pdf(self.content, size=self.size)


def ruled() -> Invoice:
    page = Invoice(1)
    page.text(60, 720, "INVOICE", 24)
    page.lines(60, 680, "Example Timber Ltd", "Unit 4, Mill Road")
    page.lines(400, 680, "Number 20417", "Issued 3 March")
    for row in range(8):
        page.shade(55, 614 - 22 * row, 500, 0.6, 0)
    page.totals(400, 550, 430, page.rows(6, 600, 22, (60, 300, 440, 550)))
    return page


def sparse() -> Invoice:
    page = Invoice(2)
    page.text(470, 740, "Invoice 88", 14)
    page.text(40, 600, "Amount due", 9)
    page.amount(150, 570, 148_230, 26)
    page.totals(40, 580, 250, page.rows(2, 480, 60, (40, 330, 460, 580), 9), 40)
    return page


def dense() -> Invoice:
    page = Invoice(3, comma=True)
    page.text(40, 750, "Rechnung 2291", 14)
    for row in range(0, 24, 2):
        page.shade(36, 697 - 10 * row, 540, 10, 0.92)
    page.totals(430, 570, 440, page.rows(24, 710, 10, (40, 260, 420, 570), 7))
    return page


def side_by_side() -> Invoice:
    page = Invoice(4, (792, 612))
    page.shade(0, 120, 190, 492, 0.85)
    page.lines(20, 560, "Example Joinery", "Statement of account", "Earlier payments")
    for row, month in enumerate(("January", "February", "March", "April")):
        page.text(20, 490 - 18 * row, month)
        page.amount(170, 490 - 18 * row, page.random.randint(5_000, 400_000))
    first = page.rows(4, 540, 18, (215, 320, 400, 470), 9)
    page.totals(600, 765, 400, first + page.rows(4, 540, 18, (510, 615, 695, 765), 9))
    return page


def till_roll() -> Invoice:
    page = Invoice(5, (227, 620))
    page.lines(50, 590, "EXAMPLE HARDWARE", "Till 2  Receipt 5530")
    page.totals(10, 217, 330, page.rows(14, 540, 13, (10, 105, 165, 217), 8))
    page.text(70, 250, "Thank you")
    return page


def with_slip() -> Invoice:
    page = Invoice(6)
    page.shade(0, 720, 612, 72, 0.15)
    page.content += b"1 g "
    page.text(40, 748, "Example Energy", 20)
    page.text(420, 750, "Please pay")
    page.amount(580, 746, 61_874, 18)
    page.content += b"0 g "
    for row, name in enumerate(("Last bill", "Paid", "Carried over")):
        page.text(40 + 190 * row, 680, name, 8)
        page.amount(120 + 190 * row, 655, page.random.randint(1_000, 90_000), 16)
    page.totals(400, 570, 500, page.rows(3, 600, 20, (40, 300, 440, 570)))
    page.text(150, 140, "- " * 60, 8)
    for row, name in enumerate(("Within 10 days", "Within 30 days", "Later")):
        page.text(200 + 130 * row, 30, name, 7)
        page.amount(285 + 130 * row, 30, 60_000 + 937 * row, 7)
    return page


def like_rows() -> Invoice:
    page = Invoice(7)
    page.text(40, 750, "Parking, daily charges", 14)
    for row in range(31):
        page.text(40, 720 - 12 * row, "Day ticket", 8)
        for right, cents in ((400, 1_000), (480, 200), (560, 1_200)):
            page.amount(right, 720 - 12 * row, cents, 8)
    page.totals(430, 560, 330, 31_000)
    return page


def form() -> Invoice:
    page = Invoice(8)
    page.text(40, 750, "Freight invoice", 16)
    names = ("Freight", "Fuel", "Handling", "Customs", "Storage", "Insurance", "Tolls", "Waiting", "Total")
    for number, name in enumerate(names):
        x, y = 40 + 180 * (number % 3), 640 - 150 * (number // 3)
        page.content += b"%d %d 170 80 re S " % (x, y)
        page.text(x + 4, y + 70, f"{name} charge", 6)
        page.amount(x + 160, y + 10, page.random.randint(500, 90_000), 12)
    return page


def leaders() -> Invoice:
    page = Invoice(9)
    page.text(220, 740, "Statement of fees", 16)
    for row, goods in enumerate(GOODS[:9]):
        page.text(70, 680 - 46 * row, f"Advice on the supply of {goods.lower()}, and letters to the maker")
        page.text(70, 667 - 46 * row, "including time spent on the telephone " + ". " * 42)
        page.amount(560, 667 - 46 * row, page.random.randint(5_000, 200_000))
    return page


LAYOUTS = (ruled, sparse, dense, side_by_side, till_roll, with_slip, like_rows, form, leaders)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.invoices", description=__doc__)
    parser.add_argument("--model", required=True)
    handler = EndpointHandler(parser.parse_args().model, task="ocr", request_timeout=7200)
    print("| Invoice | Amounts | Kept, unchecked | Kept, checked | Hidden ones shown |\n" + "|---" * 5 + "|")
    for layout in LAYOUTS:
        invoice = layout()
        texts = [
            handler({"image": invoice.file(), "verify": each})[0]["generated_text"] for each in (False, True)
        ]
        found = (Counter(re.findall(r"\d[\d.,]*\d", text)) & Counter(invoice.amounts) for text in texts)
        kept = " | ".join(str(each.total()) for each in found)
        shown = sum(amount in texts[1] for amount in HIDDEN)
        print(f"| {layout.__name__} | {len(invoice.amounts)} | {kept} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
