"""Edit a catalogue at random, kill its updates at random, and compare each end with a fresh run.

python -m tests.cli.edits_and_kills FOLDER SUFFIX SEED ROUNDS

It is a program of its own because it forks, which a process that holds torch's threads must not.
"""

import csv
import os
import random
import signal
import sys
from collections import Counter
from contextlib import redirect_stderr
from importlib import import_module
from io import StringIO
from pathlib import Path

import mmhandlers
from mmhandlers.cli.batch.stores import open_store
from mmhandlers.cli.main import main
from tests.cli.stand_in_model import StandIn

IN_FLIGHT = 2  # rows that the model may have answered and batch not yet written
ANSWERS = []  # of this child


class Catalogue:
    def __init__(self, chance):
        self.chance, self.rows, self.model, self.made = chance, [], "one", 0
        for _ in range(8):
            self.add()

    def word(self):
        return self.chance.choice(["red", "blue; hat", "é;;", "fail", ""]) + f"{self.chance.random():.3}"[2:]

    def add(self):
        self.made += 1
        row = {
            "SKU": f"{self.made:03}",
            "Title": f"{self.made:03} {self.word()}",
            "Photo": f"{self.made}.png",
            "Price": "1",
        }
        Path(row["Photo"]).write_text(self.word())
        self.rows.insert(self.chance.randint(0, len(self.rows)), row)

    def edit(self):
        row = self.chance.choice(self.rows)
        match self.chance.choice(
            ["add", "remove", "title", "price", "photo", "lose", "empty", "move", "model"]
        ):
            case "add":
                self.add()
            case "remove" if len(self.rows) > 4:
                self.rows.remove(row)
            case "title" | "price" as column:
                row[column.title()] = f"{row['SKU']} {self.word()}"
            case "photo" if row["Photo"]:
                Path(row["Photo"]).write_text(self.word())
            case "lose" if row["Photo"]:
                Path(row["Photo"]).unlink(missing_ok=True)
            case "empty":
                row |= {"Title": "", "Photo": ""}
                self.add()
            case "move":
                self.chance.shuffle(self.rows)
            case "model":
                self.model = self.chance.choice(["one", "two"])

    def save(self):
        with Path("in.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.rows[0])
            writer.writeheader()
            writer.writerows(self.rows)


def run(arguments, calls_to_live=None, after_answers=0):
    """Run batch in a child, and give its exit code.

    It is killed at that call into or out of our code, counted from when the model has given so many answers.
    """
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    calls = 0

    def count(frame, *_):
        nonlocal calls
        calls += len(ANSWERS) >= after_answers and "mmhandlers/cli/" in frame.f_code.co_filename
        if calls == calls_to_live:
            os.kill(os.getpid(), signal.SIGKILL)

    status = 99
    try:
        sys.setprofile(count)
        with redirect_stderr(StringIO()) as printed:
            status = main(arguments)
        sys.setprofile(None)
        Path("calls").write_text(str(calls))
        Path("printed").write_text(printed.getvalue())
    finally:
        os._exit(status)


def log(item):
    """Note the SKU that opens a title. A row that fails, or only checks the model, may be sent again."""
    ANSWERS.append(item)
    if "text" in item and "fail" not in item["text"] and "pages" not in item:
        with Path("answered").open("a") as file:
            print(item["text"][:3], file=file)


def finished(path):
    keys = ("id", "digest", "content_hash", "model_fingerprint")
    return {tuple(map(record.get, keys)) for record in open_store(path).records()}


def update_with_kills(update, out, fresh, chance, calls):
    """Try to kill some runs, at any moment or soon after an answer. Give the number that were killed."""
    journal, kills, answers = Path(f"{out}.journal"), 0, Counter()
    for _ in range(chance.randint(1, 4)):
        done = {each[0] for each in finished(journal) & finished(fresh)}
        Path("answered").write_text("")
        moment = chance.choice(
            [(chance.randint(1, calls), 0), *[(chance.randint(1, 200), chance.randint(2, 4))] * 2]
        )
        kills += run(update, *moment) == -signal.SIGKILL
        answers.update(sent := Path("answered").read_text().split())
        assert done.isdisjoint(sent), "a finished row was answered again"
        if journal.exists() and journal.read_bytes().endswith(b"\n"):  # as if the kill came within a line
            journal.write_bytes(journal.read_bytes() + b'{"id": "001", "dig'[: chance.randint(0, 18)])
    assert answers.total() - len(answers) <= kills * IN_FLIGHT, "answers were not written as they came"
    return kills


def play(suffix, chance, rounds):
    catalogue, out, kills = Catalogue(chance), Path(f"out{suffix}"), 0
    flags = ["--id", "SKU", "--text", "{Title}", "--image", "Photo", "--keep", "Price", "--batch-size", "1"]
    flags += ["--per-page"] * chance.randint(0, 1)
    for number in range(rounds):
        for _ in range(chance.choice([0, 3, 15, 15])):
            catalogue.edit()
        catalogue.save()
        fresh, common = (
            Path(f"fresh{number}{suffix}"),
            ["batch", "in.csv", "--model", catalogue.model, *flags],
        )
        status = run([*common, "--out", str(fresh)])
        update = [*common, "--out", str(out), "--update", "--prune"]
        kills += update_with_kills(update, out, fresh, chance, int(Path("calls").read_text()))
        if chance.random() < 0.25:
            continue  # the next edits meet an unfinished run
        assert run(update) == status, Path("printed").read_text()
        assert out.read_bytes() == fresh.read_bytes(), f"round {number} differs from a fresh run"
        assert not Path(f"{out}.journal").exists()
    return kills


if __name__ == "__main__":
    folder, suffix, seed, rounds = sys.argv[1:]
    for name in ("job", "stores.parquet" if suffix == ".parquet" else "stores"):  # once, not in every child
        import_module(f"mmhandlers.cli.batch.{name}")
    mmhandlers.EndpointHandler = model = StandIn()
    model.on_item = log
    if suffix == ".parquet":
        import_module("pyarrow").array([0])  # its first array imports pandas
    os.chdir(folder)
    print(play(suffix, random.Random(int(seed)), int(rounds)))
