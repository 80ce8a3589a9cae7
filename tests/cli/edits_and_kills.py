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
from mmhandlers.cli.main import main
from tests.cli.stand_in_model import StandIn

IN_FLIGHT = 2  # rows that the model may have answered and batch not yet written


class Catalogue:
    def __init__(self, chance):
        self.chance, self.rows, self.model, self.made = chance, [], "one", 0
        for _ in range(6):
            self.add()

    def word(self):
        return self.chance.choice(["red", "blue; hat", "é;;", "fail", ""]) + f"{self.chance.random():.3}"[2:]

    def add(self):
        self.made += 1
        row = {"SKU": f"{self.made:03}", "Title": self.word(), "Photo": f"{self.made}.png", "Price": "1"}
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
                row[column.title()] = self.word()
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


def run(arguments, calls_to_live=None):
    """Run batch in a child, which is killed at that call into or out of our code. Give its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    calls = 0

    def count(frame, *_):
        nonlocal calls
        calls += "mmhandlers/cli/" in frame.f_code.co_filename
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
    with Path("answered").open("a") as file:
        print(hash(str(item)), file=file) if "fail" not in item.get("text", "") else None


def play(suffix, chance, rounds):
    catalogue, out, kills = Catalogue(chance), Path(f"out{suffix}"), 0
    flags = ["--id", "SKU", "--text", "{Title}", "--image", "Photo", "--keep", "Price", "--batch-size", "1"]
    flags += ["--per-page"] * chance.randint(0, 1)
    for number in range(rounds):
        for _ in range(chance.randint(0, 4)):
            catalogue.edit()
        catalogue.save()
        fresh, common = (
            Path(f"fresh{number}{suffix}"),
            ["batch", "in.csv", "--model", catalogue.model, *flags],
        )
        status = run([*common, "--out", str(fresh)])
        calls, update = int(Path("calls").read_text()), [*common, "--out", str(out), "--update", "--prune"]
        Path("answered").write_text("")
        killed = sum(
            run(update, chance.randint(1, calls)) == -signal.SIGKILL for _ in range(chance.randint(1, 3))
        )
        kills += killed
        if (journal := Path(f"{out}.journal")).exists() and chance.random() < 0.5:
            journal.write_bytes(journal.read_bytes() + b'{"id": "001", "dig'[: chance.randint(1, 18)])
        if chance.random() < 0.25:
            continue  # the next edits meet an unfinished run
        assert run(update) == status, Path("printed").read_text()
        assert out.read_bytes() == fresh.read_bytes() and not journal.exists(), f"round {number}"
        repeats = sum(count - 1 for count in Counter(Path("answered").read_text().split()).values())
        assert repeats <= killed * IN_FLIGHT, f"round {number} lost finished rows"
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
