"""What the commands' parsers have in common."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any


def add_command(
    commands: Any, name: str, summary: str, examples: str, execute: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(execute=execute)
    return parser


def add_task_and_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task", help="a name, or module:Class; default: TASK, else what the model's files say"
    )
    parser.add_argument("--model", default="", help="a folder or a Hub name; default: the task's own model")


def add_endpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="a deployed endpoint, in place of a local model")
    parser.add_argument(
        "--token",
        help="for --url; default: your Hugging Face login for its endpoints, else MMHANDLERS_API_KEY",
    )


def add_markdown(parser: argparse.ArgumentParser) -> None:
    summary = "also write each document's text to DIR/NAME.md, with its figures"
    parser.add_argument("--markdown", type=path, metavar="DIR", help=summary)


def add_pairs(parser: argparse.ArgumentParser, *flags: str, help: str) -> None:
    parser.add_argument(*flags, action="append", default=[], type=_pair, metavar="NAME=VALUE", help=help)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, such as max_pixels=1000000")
    return name.strip().lower().replace("-", "_"), value


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"should be a whole number, {lowest} or more")
        return int(text)

    return count


def path(text: str) -> Path:
    return Path(text).expanduser()
