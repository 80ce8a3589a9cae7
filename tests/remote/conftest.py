import functools
import shutil

import pytest

from tests.remote.stand_in import stand_in

TASKS = {"glm_ocr": "ocr", "qwen2_audio": "audio-chat"}


@pytest.fixture(scope="session")
def _server():
    with stand_in() as server:
        yield server


@pytest.fixture
def backend(_server):
    _server.reset()
    return _server


@pytest.fixture(scope="session")
def weightless(tiny, tmp_path_factory):
    @functools.cache
    def copy(name):
        folder = tmp_path_factory.mktemp("weightless") / name
        return shutil.copytree(tiny(name), folder, ignore=shutil.ignore_patterns("*.safetensors"))

    return copy


@pytest.fixture(scope="session")
def front(_server, weightless):
    """front("qwen2_vl", ...) is a shared handler with no weights. Ask for it before scripting the backend."""
    from mmhandlers import EndpointHandler

    @functools.cache
    def start(name, **settings):
        settings = {"task": TASKS.get(name, "vl-chat"), "backend_url": _server.url} | settings
        handler = EndpointHandler(weightless(name), **settings)
        _server.bodies.clear()
        return handler

    return start
