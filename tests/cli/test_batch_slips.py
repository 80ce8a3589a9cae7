"""A slip, or a drive that is not mounted, does not cost an index its rows."""

from pathlib import Path

import pytest

from tests.cli.test_batch import results

OUT = Path("out.jsonl")


def notes(folder, names):
    Path(folder).mkdir()
    for name in names:
        Path(folder, f"{name}.txt").write_text(name)


def test_another_input_is_not_pruned_to(model):
    notes("in", "ab"), notes("other", "c")
    model.batch("in")
    before = OUT.read_bytes()
    status, printed = model.batch("other", "--update", "--prune")
    assert (status, model.items, OUT.read_bytes()) == (1, [], before) and "drop all 2 results" in printed


def test_what_lies_behind_a_broken_link_is_not_pruned(model):
    notes("in", "a"), notes("drive", "bc")
    Path("in/shared").symlink_to(Path("drive").resolve())
    model.batch("in")
    Path("drive").rename("away")
    assert "Mount its drive" in model.batch("in", "--prune")[1] and len(results(OUT)) == 3
    assert "1 kept, 2 dropped" in model.batch("in", "--prune", "--exclude", "shared")[1]


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_a_run_that_fails_most_rows_leaves_them_their_results(model, request, out):
    if out.endswith("parquet"):
        request.getfixturevalue("tables")
    notes("photos", "abcde")
    table = "id,image,text\n" + "".join(f"{name},photos/{name}.txt,\n" for name in "abcde")
    Path("in.csv").write_text(f"{table}f,,old")
    model.batch("in.csv", out=out)
    before = Path(out).read_bytes()
    Path("photos").rename("away")
    Path("in.csv").write_text(f"{table}f,,new")
    status, printed = model.batch("in.csv", "--update", out=out)
    assert (status, Path(out).read_bytes()) == (1, before) and "a.txt is missing" in printed
    Path("away").rename("photos")
    assert (model.batch("in.csv", "--update", out=out)[0], model.items) == (0, [])
    Path("photos/a.txt").unlink()
    assert "1 changed, 5 kept, 0 dropped, 1 failed" in model.batch("in.csv", "--update", out=out)[1]


def test_markdown_goes_only_when_its_result_does(model, monkeypatch):
    def reply(item, name):
        return {"error": "No."} if "x" in item["text"] or "mode" in item else {"generated_text": "Read"}

    monkeypatch.setattr(model, "_reply", reply)
    notes("in", "abcde")
    flags = ("in", "--markdown", "text", "--update")
    model.batch(*flags)
    assert "left as it was" in model.batch(*flags, "-o", "mode=wrong")[1]
    assert (len([*Path("text").iterdir()]), Path("out.jsonl.journal").exists()) == (5, False)
    Path("in/a.txt").write_text("x")
    assert model.batch(*flags)[0] == 1 and not Path("text/a.txt.md").exists()
