"""A task that passes each item's draft on, and drafts of every quality."""

import random
from dataclasses import replace

from mmhandlers.tasks import Generate, GenerationOptions, Task, sampling_from
from tests.inputs import edit_json

TASK = f"{__name__}:Quoting"


class QuotingOptions(GenerationOptions):
    draft: str = ""


class Quoting(Task):
    name = "quoting"
    options = QuotingOptions

    def prepare(self, item):
        sampling = replace(sampling_from(item.options, 40, temperature=0), stop_loops=True)
        return [Generate(item.messages, sampling, draft=item.options.draft)]

    def finish(self, item, results):
        (result,) = results
        return {
            "answer": (result.text, result.finish_reason, result.completion_tokens),
            "steps": result.steps,
        }


def endless(folder):
    """The build writes its dozen words again and again, a little differently each time."""
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=10**6))
    return folder


def partly(text, seed):
    """With a word changed, lost or doubled here and there."""
    rng = random.Random(seed)
    forms = ([[word]] * 15 + [["zz"], [], [word, word]] for word in text.split(" "))
    return " ".join(word for each in forms for word in rng.choice(each))


def misleading(text):
    """Each run of four words is right, and what follows it is wrong."""
    words = text.split(" ")
    return " ".join(word for at in range(0, len(words), 4) for word in [*words[at : at + 4], "zz" * 8])


def answers(replies):
    return [tuple(reply["answer"]) for reply in replies]


def steps(replies):
    return [reply["steps"] for reply in replies]


def with_drafts(items, replies, draft=lambda text: text):
    return [item | {"draft": draft(text)} for item, (text, *_) in zip(items, answers(replies), strict=True)]
