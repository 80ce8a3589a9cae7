"""Find a checkpoint's family. Each module of this folder adds those that it defines."""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.errors import StartupError
from mmhandlers.models.family import Family, ModelKind


def _descendants(parent: type[Family]) -> list[type[Family]]:
    return [each for child in parent.__subclasses__() for each in (child, *_descendants(child))]


for _module in iter_modules([str(Path(__file__).parent)]):
    import_module(f"{__package__}.{_module.name}")
FAMILIES = sorted((family() for family in _descendants(Family)), key=lambda family: family.name)


def family_of(files: ModelFiles, kind: ModelKind | None = None) -> Family:
    """The family that runs these files as this kind of model."""
    candidates = [family for family in FAMILIES if kind is None or kind in family.kinds]
    if kind == "projector":  # its files have no model type
        return candidates[0]
    model_type = files.model_type()
    named = files.base().json("config.json").get("architectures") if model_type else None
    matches = [family for family in candidates if any(name in family.architectures for name in named or ())]
    matches += [family for family in candidates if model_type in family.model_types]
    if not matches and kind == "audio":
        # Released versions named the first two, and scripts may look for those words.
        names = dict.fromkeys(["Qwen2-Audio", "Whisper", *(family.name for family in candidates)])
        raise StartupError(
            f"{files.source} is a '{model_type or 'typeless'}' model, but this task needs "
            f"{' or '.join(names)}. Check TASK."
        )
    return matches[0] if matches else Family()
