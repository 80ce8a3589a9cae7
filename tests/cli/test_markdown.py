import json
import shutil

import pytest
from PIL import Image

import mmhandlers
from mmhandlers.cli.markdown import path_for
from tests.cli.commands import command
from tests.tasks.ocr.scripted import scripted
from tests.tasks.ocr.test_blocks import PAGE, PHOTO


@pytest.fixture
def folder(handler, monkeypatch, tmp_path):
    """The current folder, with a scan in scans/. Every command gets a model that finds one figure."""
    ocr = handler("glm_ocr")
    monkeypatch.setattr(mmhandlers, "EndpointHandler", lambda *_, **__: ocr, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    PHOTO.save(tmp_path / "scans/my page.png")
    with scripted(ocr._service, lambda _: PAGE, doctags=True):
        yield tmp_path


def test_batch_writes_a_file_for_each_document(folder):
    for _ in range(2):  # the second run finds its own output among the scans
        assert command("batch", "scans", "--out", "out.jsonl", "--markdown", "scans/text")[0] == 0
    assert "A mill\n\n![Figure 1](my%20page.png-1.jpg)" in (folder / "scans/text/my page.png.md").read_text()
    (result,) = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    assert Image.open(result["pages"][0]["blocks"][3]["image"]).size == (350, 120)


def test_the_rows_of_an_earlier_run_get_their_files_too(folder):
    command("batch", "scans", "--out", "out.jsonl")
    assert command("batch", "scans", "--out", "out.jsonl", "--markdown", "text")[0] == 0
    assert "## Costs" in (folder / "text/my page.png.md").read_text()


def test_run_writes_one(folder, capfd):
    from mmhandlers.cli.main import main

    assert main(["run", "--image", "scans/my page.png", "--markdown", "."]) == 0
    assert "![Figure 1]" in (folder / "my page.png.md").read_text() and "base64" not in capfd.readouterr().out
    assert main(["run", "--image", "scans/my page.png", "--text", "What?", "--markdown", "asked"]) == 0
    assert [path.name for path in (folder / "asked").iterdir()] == ["my page.png.md"]


def test_a_column_is_never_one_of_the_new_options(folder):
    (folder / "in.csv").write_text("image,Layout,Rotate,Headers\nscans/my page.png,A4,weekly,no\n")
    assert command("batch", "in.csv", "--out", "out.jsonl")[0] == 0
    assert json.loads((folder / "out.jsonl").read_text())["generated_text"].startswith("Annual report")


def test_every_id_has_its_own_file_inside_the_folder(tmp_path):
    ids = [
        "../a",
        "/etc/a",
        "a/../../b",
        "..",
        "",
        "a\\b",
        "a%5Cb",
        "a:b",
        "x" * 999,
        "x" * 998,
        "\udcff",
        "é",
        7,
    ]
    paths = {path_for(tmp_path, each).resolve() for each in ids}
    assert len(paths) == len(ids) and all(path.is_relative_to(tmp_path) for path in paths)


def test_pack_sets_the_layout_model_and_doctor_checks_it(tiny, tiny_copy):
    model = tiny_copy("glm_ocr")
    shutil.copytree(tiny("pp_doclayout_v3"), model / "layout")
    shutil.copytree(tiny("image_classifier"), model / "other")
    assert command("pack", model, "--layout", "layout")[0] == command("doctor", model)[0] == 0
    assert json.loads((model / "mmhandlers.json").read_text())["layout_model"] == "layout"
    command("pack", model, "--layout", "other")
    assert "reading order" in command("doctor", model)[1]
    with pytest.raises(mmhandlers.StartupError, match="reading order"):
        mmhandlers.EndpointHandler(model)
    assert "is for ocr" in command("pack", model, "--task", "vl-chat", "--layout", "layout")[1]
