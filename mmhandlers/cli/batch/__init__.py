"""mmhandlers batch: run many inputs through a local model or an endpoint."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mmhandlers
from mmhandlers.cli.arguments import add_command, add_markdown, add_pairs, add_task_and_model, at_least, path
from mmhandlers.errors import InputError

EXAMPLES = """examples:
  mmhandlers batch catalogue.csv --out vectors.jsonl --npy vectors.npy --model google/siglip-base-patch16-224
  mmhandlers batch ./scans --out text.jsonl --url https://NAME.endpoints.huggingface.cloud
  mmhandlers batch ./photos --out captions.jsonl --model ./my-model -o prompt="Write alt text."

Run the same command again to go on after an interruption.
"""
HUB_ENDPOINTS = ".endpoints.huggingface.cloud"


def add_to(commands: Any) -> None:
    summary = "answer every file of a folder, or every row of a CSV or JSON Lines file"
    parser = add_command(commands, "batch", summary, EXAMPLES, execute)
    parser.add_argument(
        "input", type=path, metavar="INPUT", help="a folder, a .csv or .tsv, or a .jsonl file"
    )
    parser.add_argument("--out", type=path, required=True, help="the JSON Lines file of results")
    parser.add_argument("--npy", type=path, help="also write the embeddings, one row for each line of --out")
    add_markdown(parser)
    add_task_and_model(parser)
    parser.add_argument("--url", help="a deployed endpoint, in place of a local model")
    parser.add_argument(
        "--token",
        help="for --url; default: your Hugging Face login for its endpoints, else MMHANDLERS_API_KEY",
    )
    add_pairs(parser, "-o", "--option", help="a field for every row that lacks its own; may be repeated")
    parser.add_argument("--batch-size", type=at_least(1), default=32, help="rows in a request; default: 32")
    parser.add_argument("--concurrency", type=at_least(1), default=2, help="requests at once; default: 2")
    parser.add_argument("--retry-failed", action="store_true", help="try the failed rows of --out again")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.url and (arguments.task or arguments.model):
        raise InputError(
            "Give --url, or --task and --model, not both: an endpoint has its own task and model."
        )
    if arguments.npy and arguments.npy.resolve() in (arguments.out.resolve(), arguments.input.resolve()):
        raise InputError("--npy would overwrite the input or --out. Name another file.")
    if arguments.markdown and arguments.markdown.resolve() == arguments.input.resolve():
        raise InputError("The files of --markdown would be read as input next time. Name another folder.")
    # A kill is safe at any moment, so Ctrl-C need not wait for the requests under way.
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return _run(arguments)
    finally:
        signal.signal(signal.SIGINT, before)


def _run(arguments: argparse.Namespace) -> int:
    from huggingface_hub.utils import tqdm

    from mmhandlers.cli import markdown
    from mmhandlers.cli.batch.answering import Answerer
    from mmhandlers.cli.batch.results import open_results
    from mmhandlers.cli.batch.source import Source
    from mmhandlers.cli.batch.vectors import write_npy

    outputs = (arguments.out, arguments.npy, arguments.markdown)
    source = Source(
        arguments.input,
        dict(arguments.option),
        outputs,
        bool(arguments.markdown),
        ":" in (arguments.task or ""),
    )
    with open_results(arguments.out, arguments.retry_failed) as results:
        total, left = results.compare(source.rows())  # the whole input is checked before any work
        source.describe()
        if arguments.markdown:
            _save_earlier(arguments.out, arguments.markdown)
        if left:
            answerer = Answerer(_handler(arguments), source, arguments.batch_size, arguments.concurrency)
            with tqdm(total=total, initial=total - left, unit="row", disable=None) as bar:
                for answered in answerer.answer(row for row in source.rows() if not results.holds(row)):
                    for row, reply in answered if arguments.markdown else ():
                        markdown.save(reply, markdown.path_for(arguments.markdown, row.id))
                    results.append(answered)
                    bar.update(len(answered))
        counts = f"{left} new, {results.failed} failed"
        print(f"{arguments.out} holds {results.count} rows ({counts}).", file=sys.stderr)
        if results.failed:
            print(f"--retry-failed tries those again. The first is {results.first_failure}", file=sys.stderr)
        if arguments.npy:
            write_npy(arguments.out, results.count, arguments.npy)
        return int(bool(results.failed))


def _save_earlier(out: Path, folder: Path) -> None:
    """Write the files that are missing for the rows of an earlier run."""
    from mmhandlers.cli import markdown

    if out.exists():
        with out.open("rb") as lines:
            for result in map(json.loads, lines):
                if not (file := markdown.path_for(folder, result["id"])).exists():
                    markdown.save(result, file)


def _handler(arguments: argparse.Namespace) -> Callable[[Any], Any]:
    if not arguments.url:
        return mmhandlers.EndpointHandler(arguments.model, task=arguments.task)
    from mmhandlers.cli.client import Client

    return Client(arguments.url, arguments.token or default_token(arguments.url))


def default_token(url: str) -> str | None:
    """Choose the token for a URL. The Hugging Face login goes to its own endpoints, and nowhere else."""
    from huggingface_hub import get_token

    try:
        parts = urlsplit(url)
    except ValueError:
        raise InputError("Invalid --url: it is not a URL.") from None
    # The whole authority is compared, since libraries disagree on where an odd one's host begins.
    plain = parts.netloc.replace(".", "").replace("-", "").isalnum()
    if parts.scheme == "https" and plain and parts.netloc.lower().endswith(HUB_ENDPOINTS):
        return get_token()
    return os.environ.get("MMHANDLERS_API_KEY")
