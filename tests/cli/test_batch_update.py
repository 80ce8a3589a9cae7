"""`batch` run again: after edits, after kills, with another model, and on the first release's files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mmhandlers.cli.batch import files
from tests.cli.commands import command
from tests.cli.test_batch import ROOT, results
from tests.inputs import document, picture, saved, sound, wav
from tests.media.recordings import muxed

OUT = Path("out.jsonl")


@pytest.fixture
def folder(model, monkeypatch):
    monkeypatch.setattr(files, "FINE_TICK_NS", -1)  # as if the files were old
    Path("in/drafts").mkdir(parents=True)
    for seed, name in enumerate(("a.bmp", "b.BMP", "drafts/c.bmp")):
        picture(seed).save(f"in/{name}")
    return Path("in")


def ids(path=OUT):
    return [row["id"] for row in results(path)]


def test_a_file_counts_by_its_content(model, folder):
    model.batch(folder)
    before, stamp = OUT.read_bytes(), (folder / "a.bmp").stat()
    picture(9).save(folder / "a.bmp")  # of the same size, and given the same time
    os.utime(folder / "a.bmp", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    (folder / "b.BMP").touch()
    status, printed = model.batch(folder)
    assert (status, model.items, OUT.read_bytes()) == (1, [], before) and "Add --update" in printed
    (folder / "drafts/c.bmp").rename(folder / "0.bmp")
    assert "1 added, 1 changed, 1 kept, 0 dropped" in (printed := model.batch(folder, "--update")[1])
    assert len(model.items) == 2 and "1 of them are no longer in the input" in printed
    assert "0 added, 0 changed, 3 kept, 1 dropped" in model.batch(folder, "--prune")[1]
    model.batch(folder, out="fresh.jsonl")
    assert OUT.read_bytes() == Path("fresh.jsonl").read_bytes()


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_with_nothing_to_do_no_file_is_read_and_no_model_loaded(model, folder, monkeypatch, request, out):
    if out.endswith("parquet"):
        request.getfixturevalue("tables")
    (folder / "memo.wav").write_bytes(wav(sound()))
    (folder / "notes.json").write_text("{}")
    assert model.batch(folder, out=out)[0] == 0
    written = Path(out).stat()
    monkeypatch.setattr(files, "open", lambda path, _: pytest.fail(f"{path} was read"), raising=False)
    status, printed = model.batch(folder, "--update", "--prune", out=out)
    assert (status, model.loads, Path(out).stat().st_ino) == (0, 1, written.st_ino)
    assert "3 kept, 0 dropped, 0 failed, 2 skipped" in printed and "cannot take): memo.wav" in printed


def test_a_lost_or_damaged_cache_costs_only_one_question(model, folder):
    model.batch(folder)
    Path(".out.jsonl.cache").write_text("not a database, " * 99)
    assert "3 kept" in model.batch(folder, "--update")[1] and len(model.items) == 1
    assert "3 kept" in model.batch(folder, "--update")[1] and not model.items


def test_a_kept_column_is_refreshed_without_the_model(model):
    flags = ("--text", "Title", "--keep", "Price")
    Path("in.csv").write_text("Title,Price\nhat,1\ncap,2")
    model.batch("in.csv", *flags)
    Path("in.csv").write_text("Title,Price\nhat,1\ncap,3")
    assert "--update" in model.batch("in.csv", *flags)[1]
    assert "1 changed, 1 kept" in model.batch("in.csv", *flags, "--update")[1]
    assert ([row["Price"] for row in results(OUT)], model.loads) == (["1", "3"], 1)


def test_another_model_or_prompt_is_noticed_for_text(handler, tmp_path, monkeypatch):
    monkeypatch.setattr("mmhandlers.EndpointHandler", lambda name, task: handler(name))
    monkeypatch.chdir(tmp_path)
    picture().save("a.png")

    def batch(name, prompt, *flags):
        options = ("-o", f"prompt={prompt}", "-o", "max_new_tokens=2")
        return command("batch", "a.png", "--out", OUT, "--model", name, *options, *flags)

    assert batch("qwen2_vl", "What?")[0] == 0
    (first,) = results(OUT)
    assert "have changed" in batch("qwen2_vl", "Why?")[1]
    assert "has the model_fingerprint" in batch("qwen3_vl", "What?")[1] and results(OUT) == [first]
    assert "1 changed" in batch("qwen3_vl", "What?", "--update")[1]
    assert results(OUT)[0]["model_fingerprint"] != first["model_fingerprint"]


def test_a_new_model_never_joins_rows_that_it_cannot_replace(model, folder):
    model.batch(folder)
    before = OUT.read_bytes()
    assert "add --prune" in model.batch(folder, "--update", "--exclude", "a.*", name="two")[1]
    assert OUT.read_bytes() == before


@pytest.mark.parametrize("name", ["old.parquet", "old.csv"])
def test_the_first_releases_file_resumes_under_any_name(model, folder, name):
    old = {"id": "b.BMP", "digest": "44136fa355b3", "embedding": [1.0], "fingerprint": "one"}
    Path(name).write_text(json.dumps(old) + "\n")
    printed = model.batch(folder, out=name)[1]
    assert "2 added, 0 changed, 1 kept" in printed and results(Path(name))[0] == old
    assert "1 of them have no content hash" in printed
    assert "0 added, 1 changed, 2 kept" in model.batch(folder, "--update", out=name)[1]
    model.batch(folder)
    assert Path(name).read_bytes() == OUT.read_bytes()


@pytest.mark.parametrize("name", ["new.csv", "new.NPY", "new.json", "new.jsonl.gz"])
def test_a_new_out_of_another_format_is_refused(model, folder, name):
    assert "batch does not write" in model.batch(folder, out=name)[1] and [*Path().iterdir()] == [folder]


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        (("--include", "*.bmp", "--exclude", "drafts/"), ["a.bmp", "b.BMP"]),
        (("--include", "**/a.*", "--include", "./drafts"), ["a.bmp", "drafts/c.bmp"]),
        (("--exclude", "c.bmp", "--exclude", "A*"), ["b.BMP"]),
    ],
)
def test_patterns_choose_files(model, folder, flags, chosen):
    assert model.batch(folder, *flags)[0] == 0 and ids() == chosen


def test_a_damaged_photo_fails_and_a_single_file_is_never_skipped(model, folder):
    (folder / "cut.jpg").write_text("<html>")
    assert model.batch(folder)[0] == 1 and "not an image" in results(OUT)[2]["error"]
    Path("memo.wav").write_bytes(wav(sound()))
    assert "cannot hear" in model.batch("memo.wav", out="b.jsonl")[1]
    Path("old.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    assert "Save it as .xlsx" in model.batch("old.xls", out="c.jsonl")[1]


@pytest.mark.parametrize("lost", [1, 3])
def test_a_document_that_lacks_a_pages_line_is_answered_again(model, lost):
    Path("in.csv").write_text("text\na;b\nc;d")
    model.batch("in.csv", "--per-page")
    lines = OUT.read_text().splitlines(keepends=True)
    OUT.write_text("".join(lines[:lost] + lines[lost + 1 :]))
    assert model.batch("in.csv", "--per-page")[0] == 0 and len(model.items) == 1
    assert sorted(OUT.read_text().splitlines(keepends=True)) == sorted(lines)


def test_ocr_gives_a_row_for_each_page_and_chat_refuses_to(handler, tmp_path, monkeypatch):
    monkeypatch.setattr("mmhandlers.EndpointHandler", lambda name, task: handler(name))
    monkeypatch.chdir(tmp_path)
    Path("fax.tif").write_bytes(fax := document([picture(1), picture(2)]))
    flags = ("batch", "fax.tif", "--per-page", "-o", "max_new_tokens=3", "--model")
    assert command(*flags, "glm_ocr", "--out", OUT)[0] == 0
    (reply,) = handler("glm_ocr")({"image": fax, "max_new_tokens": 3})
    found = [(row["file"], row["page"], row["generated_text"]) for row in results(OUT)]
    assert found == [("fax.tif", page["page"], page["text"]) for page in reply["pages"]]
    assert "answers a document as a whole" in command(*flags, "qwen2_vl", "--out", "b.jsonl")[1]


def test_pruning_removes_the_markdown_too(handler, tmp_path, monkeypatch):
    monkeypatch.setattr("mmhandlers.EndpointHandler", lambda *_, **__: handler("glm_ocr"))
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(name).write_bytes(saved(picture()))
    flags = ("batch", ".", "--out", OUT, "--markdown", "text", "-o", "max_new_tokens=2", "--prune")
    command(*flags)
    Path("a").unlink()
    assert command(*flags)[0] == 0 and [*Path("text").iterdir()] == [Path("text/b.md")]


@pytest.mark.parametrize(("suffix", "seed"), [(".jsonl", 0), (".jsonl", 1), (".parquet", 2)])
def test_random_edits_and_kills_end_as_a_fresh_run(tmp_path, request, suffix, seed):
    if suffix == ".parquet":
        request.getfixturevalue("tables")
    line = [sys.executable, "-m", "tests.cli.edits_and_kills", tmp_path, suffix, str(seed), "8"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= 5  # kills that came before the run's end


def test_an_encoding_is_for_the_files_that_need_it_and_counts_as_their_content(model):
    Path("in").mkdir()
    for name, content in {"a": "café".encode(), "b": "чай".encode("cp1251"), "c": b"tea"}.items():
        Path(f"in/{name}.txt").write_bytes(content)
    model.batch("in", "--encoding", "cp1252")
    assert [item["text"] for item in model.items] == ["café", "÷àé", "tea"]
    assert "1 changed, 2 kept" in model.batch("in", "--encoding", "cp1251", "--update")[1]
    assert [item["text"] for item in model.items] == ["чай"]


@pytest.mark.parametrize(("build", "said"), [("whisper", "1 added"), ("glm_ocr", "cannot take): talk.mkv")])
def test_a_task_that_only_hears_gets_a_videos_sound(handler, tmp_path, monkeypatch, build, said):
    monkeypatch.setattr("mmhandlers.EndpointHandler", lambda name, task: handler(name))
    monkeypatch.chdir(tmp_path)
    picture().save("a.png")
    Path("talk.mkv").write_bytes(muxed("matroska", "flac", {0: sound().astype("float32")}, film_from=0))
    status, printed = command("batch", ".", "--out", OUT, "--model", build, "-o", "max_new_tokens=2")
    assert status == 0 and said in printed
    assert ids() == ["talk.mkv" if build == "whisper" else "a.png"]


def test_a_new_model_under_the_same_name_is_offered_what_the_last_refused(model, folder, monkeypatch):
    (folder / "memo.wav").write_bytes(wav(sound()))
    model.batch(folder)
    monkeypatch.setattr(model, "_reply", lambda *_: {"embedding": [1.0], "model_fingerprint": "two"})
    picture(9).save(folder / "a.bmp")
    for _ in range(2):
        model.batch(folder, "--update")
    assert "memo.wav" in ids()
