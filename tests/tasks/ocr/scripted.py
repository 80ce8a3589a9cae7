"""Real pages, and a model that says what a test tells it to."""

import io
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pypdfium2
from PIL import Image

from mmhandlers.media.parts import Picture, Text, parts_of
from mmhandlers.processing.builder import Prompt
from mmhandlers.processing.jobs import Generation, Predict, Prediction
from mmhandlers.processing.reading import DOCTAGS
from mmhandlers.tasks.ocr.regions import LABELS
from tests.inputs import saved
from tests.media.pdfs import pdf, typed

SIZE = (400, 400)
OPENING = "The shelves left the mill on Monday and reached the harbour that night"
MIDDLE = "Both crates had lost their labels before the clerk could list them"
CLOSING = "We shall hold the balance until the hinges have been delivered"
ROWS = [["Item", "Qty", "Amount"], ["Oak shelf", "2", "84.50"], ["Brass hinge", "12", "1,019.20"]]


def at(x, y, words, style=b""):
    """Text whose baseline is `y` points from the top."""
    return b"q %s BT /H 10 Tf %g %g Td (%s) Tj ET Q " % (style, x, SIZE[1] - y, words.encode("latin-1"))


def letter(*more, **keys):
    lines = (at(40, y, line) for y, line in ((100, OPENING), (160, MIDDLE), (220, CLOSING)))
    return pdf(b"".join((*lines, *more)), size=SIZE, **keys)


def cells(rows=ROWS, top=140):
    return b"".join(
        at(40 + 110 * x, top + 20 * y, cell) for y, row in enumerate(rows) for x, cell in enumerate(row)
    )


def bill(rows=ROWS):
    return pdf(at(40, 100, OPENING) + cells(rows), size=SIZE)


def prose():
    return pdf(typed(*[OPENING, MIDDLE, CLOSING] * 3, top=340, points=10), size=SIZE)


def scan(file):
    return pypdfium2.PdfDocument(file)[0].render(scale=2.5).to_pil().convert("RGB")


def markdown(rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["-"] * len(rows[0]), *rows[1:]))


def tag(name, top, bottom, content=""):
    """A DocTags element across the page, between two heights in points."""
    places = "".join(f"<loc_{round(500 * points / SIZE[1])}>" for points in (35, top, 385, bottom))
    return f"<{name}>{places}{content}</{name}>"


def otsl(rows):
    return "".join("".join(f"<fcel>{cell}" for cell in row) + "<nl>" for row in rows)


def prediction(*regions):
    """What the layout model would give for these (label, box) or (label, box, score), in reading order."""
    count = len(regions) + 1
    logits, centres = np.full((count, len(LABELS)), -9.0), np.full((count, 4), 0.5)
    for query, (label, (left, top, right, bottom), *score) in enumerate(reversed(regions)):
        logits[query, LABELS.index(label)] = np.log(score[0] / (1 - score[0])) if score else 3
        centres[query] = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    outputs = {"logits": logits, "pred_boxes": centres, "order_logits": np.full((count, count), -9.0)}
    return Prediction(outputs=outputs, labels={}, prompt_tokens=0)


def shown(job):
    return Image.open(io.BytesIO(job.shown)).convert("RGB")


def prompt_of(job):
    return "".join(part.text for part in parts_of(job.messages, Text))


@contextmanager
def scripted(service, *answers, doctags=False, regions=()):
    """Answer the jobs in turn, and later ones with nothing; or each by one function. Gives the jobs."""
    jobs, left = [], iter(answers)

    def result(job):
        if isinstance(job, Predict):
            return prediction(*regions)
        image = parts_of(job.messages, Picture)[0].render(None)  # which it cannot be after its request
        jobs.append(job := SimpleNamespace(**vars(job), shown=saved(image, "BMP")))
        answer = answers[0](job) if answers and callable(answers[0]) else next(left, "")
        if isinstance(answer, Exception):
            return answer
        text, reason = answer if isinstance(answer, tuple) else (answer, "stop")
        warnings = () if reason == "stop" else (reason,)
        return Generation(
            text=text, finish_reason=reason, warnings=warnings, prompt_tokens=1, completion_tokens=1
        )

    def submit(prompts, check_wanted):
        futures = [Future() for _ in prompts]
        for prompt, future in zip(prompts, futures, strict=True):
            outcome = result(prompt.inputs["job"])
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        return futures

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(service.engine, "encode", lambda job: Prompt({"job": job})))
        patches.enter_context(mock.patch.object(service.engine, "submit", submit))
        if doctags:
            patches.enter_context(mock.patch.object(service.task.model, "reader", DOCTAGS))
        yield jobs
