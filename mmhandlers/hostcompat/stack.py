"""Notice a failed install. The host ignores pip's errors and starts with its own old packages."""

from importlib import metadata

from mmhandlers.errors import StartupError

OLDEST_TRANSFORMERS = (5, 17)


def check_stack() -> None:
    try:
        found = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        found = None
    if found is None or tuple(int(number) for number in found.split(".")[:2]) < OLDEST_TRANSFORMERS:
        raise StartupError(
            f"mmhandlers needs transformers {'.'.join(map(str, OLDEST_TRANSFORMERS))} or newer, but found "
            f"{found or 'none'}. On Inference Endpoints this means that `pip install -r requirements.txt` "
            "failed: look for pip's error earlier in the log, and check that the repo holds requirements.txt "
            "and the wheel in mmhandlers/hostcompat/."
        )
