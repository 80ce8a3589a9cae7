"""Tasks whose `run` each test writes for itself."""

from mmhandlers.tasks import Generate, Message, Picture, Sampling, Task, Text, parts_of

NAME = f"{__name__}:Scripted"


class Scripted(Task):
    name = "scripted"

    def run(self, item):
        raise NotImplementedError


def script(monkeypatch, run, **attributes):
    monkeypatch.setattr(Scripted, "run", staticmethod(run))
    for name, value in attributes.items():
        monkeypatch.setattr(Scripted, name, value)


def ask(*parts, tokens=3):
    parts = tuple(Text(part) if isinstance(part, str) else part for part in parts)
    return Generate((Message("user", parts),), Sampling(tokens, temperature=0))


def pictures(item):
    return parts_of(item.messages, Picture)
