"""What is particular to a family stays in its own short file, and the manual lists them all."""

import ast
import inspect
import re
from pathlib import Path

from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import mmhandlers
from mmhandlers.models.registry import FAMILIES

PACKAGE = Path(mmhandlers.__file__).parent
ALSO_WORDS = {"clip"}  # of sound or video
REPO_NAME = re.compile(r"[\w-]+/\w+-[\w-]+")  # in a command's example


def model_types_in(source):
    """Those of our families as words anywhere, and all of transformers' as strings or in import paths."""
    ours = {name for family in FAMILIES for name in (*family.model_types, *family.backbones)}
    found = (ours - ALSO_WORDS) & set(re.findall(r"\w+", REPO_NAME.sub("", source)))
    found |= set(re.findall(r"transformers\.models\.(\w+)", source)) - {"auto"}
    strings = {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
    return found | (strings & CONFIG_MAPPING_NAMES.keys())


def test_no_model_type_is_named_outside_the_models_folder():
    leaky = "from transformers.models.bark import x\nif kind == 'clip': pass  # llava"
    assert model_types_in(leaky) == {"bark", "clip", "llava"}
    outside = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "models" not in path.parents]
    assert {path: names for path in outside if (names := model_types_in(path.read_text()))} == {}


def test_a_usual_family_takes_at_most_40_lines():
    """An unusual one loads its network in a way of its own."""
    files = {Path(inspect.getfile(type(family))) for family in FAMILIES if "load" not in vars(type(family))}
    assert len(files) > 10
    assert {path: lines for path in files if (lines := len(path.read_text().splitlines())) > 40} == {}


def row_for(family):
    cells = [
        family.name,
        ", ".join(f"`{name}`" for name in family.model_types),
        f"`{family.task}`" if family.task else "",
        "yes" if family.has_fast_path else "no",
        family.float16,
        f"{family.max_pixels:,}" if family.max_pixels else "",
    ]
    return f"| {' | '.join(cells)} |".replace("  ", " ")


def test_the_manuals_table_is_the_registry():
    table = (PACKAGE.parent / "docs/families.md").read_text().split("\n\n")[2]
    assert table.splitlines()[2:] == [row_for(family) for family in FAMILIES]
