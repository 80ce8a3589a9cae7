"""The drop-in's files, as this installation holds them."""

from pathlib import Path

HANDLER, REQUIREMENTS = "handler.py", "requirements.txt"
PACKAGE = Path(__file__).resolve().parents[2]
NOT_ON_THE_HOST = {"cli", "server", "__main__.py"}  # at the top of the package


def top_file(name: str) -> bytes:
    """A wheel carries the repo's top-level files in top/; a checkout has them beside the package."""
    bundled = Path(__file__).with_name("top")
    return ((bundled if bundled.is_dir() else PACKAGE.parent) / name).read_bytes()


def package_files() -> dict[str, bytes]:
    paths = (path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*")) if path.is_file())
    return {
        f"mmhandlers/{path.as_posix()}": (PACKAGE / path).read_bytes()
        for path in paths
        if path.parts[0] not in NOT_ON_THE_HOST
        and "__pycache__" not in path.parts
        and not path.name.startswith(".")
    }
