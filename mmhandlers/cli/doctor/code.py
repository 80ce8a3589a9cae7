"""Check handler.py and the package beside it, without running them."""

import ast
import re
from pathlib import Path

from mmhandlers.cli.doctor.report import Report
from mmhandlers.cli.pack.manifest import read_manifest
from mmhandlers.cli.pack.originals import HANDLER
from mmhandlers.cli.pack.own_task import HOST_PYTHON
from mmhandlers.errors import StartupError

INSTALL = re.compile(r"\b(pip3?|apt|apt-get|conda)\b.{0,80}\binstall\b", re.DOTALL)
RUNS_COMMANDS = re.compile(r"(^|\.)(system|popen|Popen|run|call|check_call|check_output|main)$")


def check_code(folder: Path, report: Report) -> None:
    if not (folder / HANDLER).is_file():
        raise StartupError(f"There is no {HANDLER} at the top of {folder}. Run `mmhandlers pack`.")
    try:
        nodes = list(ast.walk(ast.parse((folder / HANDLER).read_bytes(), feature_version=HOST_PYTHON)))
    except (SyntaxError, ValueError) as error:
        raise StartupError(f"{HANDLER} is not valid on the host's Python 3.11: {error}.") from None
    report.faults += [
        f"{HANDLER}, line {node.lineno}: {problem}"
        for node in nodes
        if isinstance(node, ast.stmt | ast.expr) and (problem := _problem(node))
    ]
    if not any(_names_the_handler(node) for node in nodes):
        report.faults.append(f"{HANDLER} defines no EndpointHandler, the class that the host loads.")
    if any(_imports_us(node) for node in nodes):
        _check_package(folder)
    else:
        report.warnings.append(
            f"{HANDLER} does not use mmhandlers, and the other checks assume that it does. "
            "`mmhandlers pack --force` replaces it."
        )


def _problem(node: ast.AST) -> str | None:
    if isinstance(node, ast.ImportFrom) and node.level:
        return "a relative import fails on the host. Import by the full name."
    if isinstance(node, ast.Call) and RUNS_COMMANDS.search(ast.unparse(node.func)):
        if INSTALL.search(ast.unparse(node)):
            return (
                "it installs packages as it runs. That fails at a restart without network, and the host has "
                "imported its own transformers by then. List wheels in requirements.txt."
            )
    elif (
        isinstance(node, ast.FunctionDef) and node.name == "__init__" and "asyncio.run(" in ast.unparse(node)
    ):
        return "asyncio.run fails in __init__, which the host calls inside an event loop. Use a thread."
    return None


def _names_the_handler(node: ast.AST) -> bool:
    if isinstance(node, ast.alias):
        return (node.asname or node.name) in ("EndpointHandler", "*")
    return "EndpointHandler" in (getattr(node, "name", None), getattr(node, "id", None))


def _imports_us(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom) and "mmhandlers" in ast.unparse(node)


def _check_package(folder: Path) -> None:
    expected = read_manifest(folder) or ("mmhandlers/__init__.py", "mmhandlers/endpoint.py")
    ours = (name for name in expected if name.startswith("mmhandlers/") and name.endswith(".py"))
    missing = [name for name in ours if not (folder / name).is_file()]
    if missing:
        raise StartupError(
            f"{missing[0]} is missing, so {HANDLER} cannot be imported. Run `mmhandlers pack`."
        )
