"""Check what a job gives a transcriber: one window of sound, and the language spoken in it."""

from collections.abc import Mapping

from mmhandlers.errors import InputError
from mmhandlers.media.parts import Audio, parts_of
from mmhandlers.processing.jobs import Job

OTHER_NAMES = {"castilian": "es", "farsi": "fa", "flemish": "nl", "mandarin": "zh"}
OTHER_NAMES |= {"tagalog": "fil", "tl": "fil"}


def only_clip(job: Job, seconds: float) -> Audio:
    """Take the job's one recording, which may be at most so long."""
    clips = parts_of(job.messages, Audio)
    if len(clips) != 1 or clips[0].seconds > seconds:
        raise InputError(f"This model transcribes one recording of at most {seconds} s in each job.")
    return clips[0]


def language_code(asked: str, languages: Mapping[str, str]) -> str:
    """Find a code such as 'pt-BR', or an English name, among a model's names by their codes."""
    word = asked.strip().lower().replace("_", "-").partition("-")[0]
    code = ({name.lower(): code for code, name in languages.items()} | OTHER_NAMES).get(word, word)
    if code not in languages:
        raise InputError(
            f"this model does not know it. Give one of {', '.join(sorted(languages))}, or leave it out.",
            field="language",
        )
    return code
