"""What batch and search cost beside the model: an idle update, peak memory, and a search.

python -m benchmarks.index [--rows 10000 100000] [--formats parquet jsonl]

Each row has a title and a photo file. The model is a stand-in that gives 1,024 random numbers at once, so
its own time and memory hide nothing. Each command is a new process.
"""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH = 1_024
MAPPED = ["--id", "SKU", "--text", "{Title}. {Description}", "--image", "Photo", "--keep", "Price"]


def child(arguments: list[str]) -> None:
    """Run one command, and print its cost as the last line."""
    import mmhandlers
    from mmhandlers.cli.main import main
    from tests.cli.stand_in_model import StandIn

    model, loaded = StandIn(WIDTH), []
    model.on_item = lambda item: None

    def load(*given, **named):
        loaded.append(time.perf_counter())
        return model(*given, **named)

    mmhandlers.EndpointHandler = load
    assert main(arguments) == 0 and "torch" not in sys.modules
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"mib": peak, "after_loading": loaded and time.perf_counter() - loaded[0]}))


def measure(*arguments: object) -> dict:
    began = time.perf_counter()
    line = [sys.executable, "-m", "benchmarks.index", "child", *map(str, arguments), "--model", "stand-in"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"seconds": time.perf_counter() - began}


def write_catalogue(folder: Path, rows: int) -> Path:
    (folder / "photos").mkdir(parents=True)
    with (folder / "catalogue.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["SKU", "Title", "Description", "Photo", "Price"])
        for number in range(rows):
            (folder / f"photos/{number}.jpg").write_bytes(b"\xff\xd8\xff%d" % number)
            description = "Solid oak, oiled by hand, with a woven seat. " * 3
            writer.writerow([f"{number:06}", f"Chair {number}", description, f"photos/{number}.jpg", 49.5])
    return folder / "catalogue.csv"


def report(table: Path, rows: int, suffix: str) -> None:
    out = table.with_name(f"index.{suffix}")
    command = ("batch", table, *MAPPED, "--out", out, "--update", "--prune")
    first, idle = measure(*command), measure(*command)
    (table.parent / "photos/0.jpg").write_bytes(b"\xff\xd8\xff" + suffix.encode())
    changed, search = measure(*command), measure("search", out, "--text", "a chair")
    assert not idle["after_loading"], "an idle update loaded the model"
    cells = [f"{each['seconds']:.1f} s, {each['mib']:.0f} MiB" for each in (first, idle, changed)]
    print(f"| {rows:,} | {suffix} | {' | '.join(cells)} | {search['after_loading']:.2f} s |", flush=True)
    out.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.index", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--formats", nargs="+", default=["parquet", "jsonl"])
    options = parser.parse_args()
    print("| Rows | Format | First run | Nothing to do | One photo changed | Search |")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            table = write_catalogue(Path(folder), rows)
            for suffix in options.formats:
                report(table, rows, suffix)


if __name__ == "__main__":
    child(sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
