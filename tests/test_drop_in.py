"""The three things that a user copies into a model repo."""

import gc
import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from mmhandlers.hostcompat.build_wheel import HERE, build
from tests.inputs import one_request

ROOT = Path(__file__).parents[1]
# As the host does it: by file name, inside a running event loop, then called on another thread.
LIKE_THE_HOST = """
import asyncio, importlib.util, json, sys

def forbid(event, arguments):
    installs = event == "subprocess.Popen" and "pip" in str(arguments[1])
    if installs or event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"start-up tried {event}")

async def main(folder):
    sys.addaudithook(forbid)
    spec = importlib.util.spec_from_file_location("handler.EndpointHandler", f"{folder}/handler.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert sys.modules["mmhandlers"].__file__.startswith(folder)
    print(json.dumps(await asyncio.to_thread(module.EndpointHandler(folder), json.load(sys.stdin))))

asyncio.run(main(sys.argv[1]))
"""


def test_a_copy_in_a_model_folder_answers(tiny_copy, handler, tmp_path):
    folder = tiny_copy("glm_ocr")
    shutil.copy(ROOT / "handler.py", folder)
    shutil.copytree(ROOT / "mmhandlers", folder / "mmhandlers")
    body = {"inputs": one_request("glm_ocr")}
    command = [sys.executable, "-c", LIKE_THE_HOST, str(folder)]
    output = subprocess.check_output(command, input=json.dumps(body), text=True, cwd=tmp_path)
    assert json.loads(output) == handler("glm_ocr")(body)


def test_the_wheel_is_what_its_source_builds(tmp_path):
    built = build(tmp_path)
    assert [path.name for path in HERE.glob("*.whl")] == [built.name]
    assert (HERE / built.name).read_bytes() == built.read_bytes()
    assert f"mmhandlers-hostcompat=={built.name.split('-')[1]}" in (ROOT / "requirements.txt").read_text()


def test_the_shim_repairs_the_hosts_imports_and_no_other_process(tmp_path):
    zipfile.ZipFile(build(tmp_path)).extractall(tmp_path)
    (tmp_path / "diffusers.py").write_text("raise ImportError('too old')")
    (tmp_path / "huggingface_inference_toolkit.py").write_text(
        "import importlib.util\nfrom transformers.file_utils import is_tf_available\n"
        "assert not is_tf_available() and importlib.util.find_spec('diffusers') is None"
    )
    script = (
        "import site, sys; site.addsitedir('.'); assert 'transformers' not in sys.modules;"
        "import huggingface_inference_toolkit; print('started')"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "started\n"


def test_the_pins_leave_the_hosts_own_packages_and_meet_our_requirements():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    assert not pins.keys() & {"torch", "torchvision", "numpy", "starlette"}
    for requirement in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        assert requirement.name not in pins or pins[requirement.name] in requirement.specifier


def test_the_import_rules():
    pytest.importorskip("importlinter")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_the_import_leaves_the_garbage_collector_as_it_was(switch):
    getattr(gc, switch)()
    try:
        from mmhandlers import EndpointHandler  # noqa: F401

        assert gc.isenabled() == (switch == "enable")
    finally:
        gc.enable()
