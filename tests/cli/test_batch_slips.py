"""A slip, or a drive that is not mounted, does not cost an index its rows."""

from pathlib import Path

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
