"""The flags of batch, and which of them cannot go together."""

import argparse
import codecs

from mmhandlers.cli.arguments import add_endpoint, add_markdown, add_pairs, add_task_and_model, at_least, path
from mmhandlers.errors import InputError

MEDIA_FLAGS = ("image", "audio", "video")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "input",
        type=path,
        metavar="INPUT",
        help="a folder, a file, or a .csv, .tsv, .xlsx, .parquet or .jsonl",
    )
    add("--out", type=path, required=True, help="the results: Parquet if named .parquet, else JSON Lines")
    add("--npy", type=path, help="also write the embeddings, one row for each of --out")
    add_markdown(parser)
    add("--per-page", action="store_true", help="give each page of a document a row of its own")
    add_task_and_model(parser)
    add_endpoint(parser)
    add_pairs(parser, "-o", "--option", help="a field for every row that lacks its own; may be repeated")
    add("--batch-size", type=at_least(1), default=32, help="rows in a request; default: 32")
    add("--concurrency", type=at_least(1), default=2, help="requests at once; default: 2")
    _add_groups(parser)


def _add_groups(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running again").add_argument
    add(
        "--update", action="store_true", help="answer changed rows and files again, and replace their results"
    )
    add("--prune", action="store_true", help="drop the results of rows that are no longer in the input")
    add("--retry-failed", action="store_true", help="try the failed rows of --out again")

    add = parser.add_argument_group(
        "a table", "Once one column is named, no other is an option."
    ).add_argument
    add("--id", metavar="COLUMN", help="what tells the rows apart; default: id, else the row's number")
    add("--text", metavar="TEMPLATE", help='the text to send, such as "{Title}. {Description}"')
    add("--image", action="append", default=[], metavar="COLUMN", help="paths or URLs; may be repeated")
    add("--audio", action="append", default=[], metavar="COLUMN", help="paths or URLs of recordings")
    add("--video", action="append", default=[], metavar="COLUMN", help="paths or URLs of videos")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy it to --out; may be repeated")
    add("--sheet", help="the sheet of a workbook")
    add("--encoding", type=_encoding, help="of text that is not Unicode, such as cp1252")

    add = parser.add_argument_group("a folder").add_argument
    add("--include", action="append", default=[], metavar="PATTERN", help="only such files, as in '*.pdf'")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="leave out such files or folders")


def _encoding(name: str) -> str:
    try:
        b" ".decode(name, "ignore")
    except LookupError:
        raise argparse.ArgumentTypeError(
            "should be an encoding, such as cp1252, cp1251 or shift_jis"
        ) from None
    return codecs.lookup(name).name


def check_flags(arguments: argparse.Namespace) -> None:
    if not arguments.input.exists():
        raise InputError(f"There is no {arguments.input}. Name a folder, a table or a file.")
    if arguments.out.resolve() == arguments.input.resolve():
        raise InputError("--out would overwrite the input. Name another file.")
    if arguments.npy and arguments.npy.resolve() in (arguments.out.resolve(), arguments.input.resolve()):
        raise InputError("--npy would overwrite the input or --out. Name another file.")
    if arguments.markdown and arguments.markdown.resolve() == arguments.input.resolve():
        raise InputError("The files of --markdown would be read as input next time. Name another folder.")
    if arguments.markdown and arguments.per_page:
        raise InputError("--markdown writes whole documents, so it cannot go with --per-page. Leave one out.")
    for flag in ("audio", "video"):
        if len(getattr(arguments, flag)) > 1:
            raise InputError(f"A row takes one {flag} column. Give --{flag} once.")


def refuse_flags(arguments: argparse.Namespace, flags: tuple[str, ...], needs: str) -> None:
    for flag in flags:
        if getattr(arguments, flag):
            advice = ' For a prompt, use -o prompt="…".' if flag == "text" else ""
            raise InputError(
                f"--{flag} is for {needs}, and {arguments.input} is not one. Leave it out.{advice}"
            )
