"""A task of two rounds: read a receipt, then check its total with a prompt that quotes the reading.

cd examples && mmhandlers run --task receipt:Receipt --image receipt.png
"""

import re

from mmhandlers import InputError
from mmhandlers.tasks import Generate, Message, Picture, Task, Text, parts_of, sampling_from

READ = "Extract all text and numbers from this image."
CHECK = "A first reading of this receipt gave: {}\nWhat is the total on the receipt?"
AMOUNT = re.compile(r"(\d[\d.,]*)[.,](\d\d)(?!\d)")
TOTAL = re.compile(rf"(?<!sub[ -])\btotal\b\D{{0,20}}{AMOUNT.pattern}", re.IGNORECASE)


class Receipt(Task):
    name = "receipt"
    default_model = "HuggingFaceTB/SmolVLM-256M-Instruct"

    def run(self, item):
        pictures = parts_of(item.messages, Picture)
        if not pictures:
            raise InputError("Send an 'image' of a receipt, or a PDF with one on each page.")
        sampling = sampling_from(item.options, max_new_tokens=256, temperature=0)
        return {"receipts": (yield [read_and_check(picture, sampling) for picture in pictures])}


def read_and_check(picture, sampling):
    (reading,) = yield [ask(picture, READ, sampling)]
    text = reading.text.strip()
    lines = [found[0] for found in TOTAL.finditer(text)]
    (check,) = yield [ask(picture, CHECK.format(lines[-1] if lines else text), sampling)]
    read, checked = amounts(lines[-1]) if lines else [], amounts(check.text)
    total = next(iter(read + checked), None)
    return {"text": text, "total": total, "confirmed": total in read and total in checked}


def ask(picture, question, sampling):
    return Generate((Message("user", (picture, Text(question))),), sampling)


def amounts(text):
    """Read both 1,234.50 and 1.234,50."""
    return [f"{re.sub('[.,]', '', whole)}.{cents}" for whole, cents in AMOUNT.findall(text)]
