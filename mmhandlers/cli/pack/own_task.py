"""Find the source files of a user's own task, and what else they import, without running them."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mmhandlers.errors import StartupError

HOST_PYTHON = (3, 11)


@dataclass
class Sources:
    files: dict[str, bytes] = field(default_factory=dict)  # by their paths from the folder
    outside: dict[str, str] = field(default_factory=dict)  # a top-level module, and the file that needs it


def sources_of(target: str, folder: Path) -> Sources:
    """Follow the imports of a module:Class through a folder. No files, if its module is not there."""
    sources, entry = Sources(), target.partition(":")[0]
    wanted = [(entry, "")] if _file_of(entry, folder) else []
    while wanted:
        module, importer = wanted.pop()
        top = module.partition(".")[0]
        path = _file_of(module, folder)
        if "." in module:
            wanted.append((module.rpartition(".")[0], importer))  # importing it runs its package first
        elif importer and not path and not any((folder / top).glob("*.py")) and top != "mmhandlers":
            sources.outside.setdefault(top, importer)
        if path and (name := path.relative_to(folder).as_posix()) not in sources.files:
            sources.files[name] = path.read_bytes()
            package = name.split("/")[:-1]
            imports = _imports(_parsed(name, sources.files[name]), package, is_needed=True)
            wanted += [(each, name if is_needed else "") for each, is_needed in imports]
    return sources


def _file_of(module: str, folder: Path) -> Path | None:
    parts = module.split(".")
    if parts[0] == "mmhandlers" or not all(part.isidentifier() for part in parts):
        return None
    place = folder.joinpath(*parts)
    return next((path for path in (place / "__init__.py", place.with_suffix(".py")) if path.is_file()), None)


def _parsed(name: str, content: bytes) -> ast.AST:
    try:
        return ast.parse(content, feature_version=HOST_PYTHON)
    except (SyntaxError, ValueError) as error:
        raise StartupError(f"{name} is not valid on the host's Python 3.11: {error}.") from None


def _imports(node: ast.AST, package: list[str], is_needed: bool) -> Iterator[tuple[str, bool]]:
    """Yield each name that may be a module, and whether the file fails without it."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, is_needed) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        start = package[: len(package) + 1 - node.level] if node.level else []
        for alias in node.names:
            yield ".".join(filter(None, (*start, node.module, alias.name))), is_needed
    optional = node.body if isinstance(node, ast.Try | ast.If) and _is_a_guard(node) else []
    for child in ast.iter_child_nodes(node):
        yield from _imports(child, package, is_needed and child not in optional)


def _is_a_guard(node: ast.Try | ast.If) -> bool:
    if isinstance(node, ast.If):
        return ast.unparse(node.test).endswith("TYPE_CHECKING")
    caught = " ".join(ast.unparse(each.type) for each in node.handlers if each.type)
    return "ImportError" in caught or "ModuleNotFoundError" in caught
