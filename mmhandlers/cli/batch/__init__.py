"""mmhandlers batch: run many inputs through a local model or an endpoint."""

import argparse
import logging
import signal
from functools import partial
from typing import TYPE_CHECKING, Any

from mmhandlers.cli.arguments import add_command
from mmhandlers.cli.batch.options import MEDIA_FLAGS, add_flags, check_flags, refuse_flags
from mmhandlers.cli.connection import check_endpoint, default_token, handler_for
from mmhandlers.errors import InputError

if TYPE_CHECKING:
    from mmhandlers.cli.batch.tables import Table

__all__ = ["add_to", "default_token"]

EXAMPLES = """examples:
  mmhandlers batch catalogue.xlsx --out index.parquet --model google/siglip-base-patch16-224 \\
      --id SKU --text "{Title}. {Description}" --image Photo --keep Price
  mmhandlers batch ./documents --out index.parquet --model ./my-model --per-page --update --prune
  mmhandlers batch ./scans --out text.jsonl --url https://NAME.endpoints.huggingface.cloud
  mmhandlers batch ./photos --out captions.jsonl --model ./my-model -o prompt="Write alt text."

Run the same command again to go on after an interruption.
"""


def add_to(commands: Any) -> None:
    summary = "answer every file of a folder, or every row of a table"
    add_flags(add_command(commands, "batch", summary, EXAMPLES, execute))


def execute(arguments: argparse.Namespace) -> int:
    check_endpoint(arguments)
    check_flags(arguments)
    # A kill is safe at any moment, so Ctrl-C need not wait for the requests under way.
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    decoders = logging.getLogger("mmhandlers.media.failures")
    decoders.setLevel(logging.WARNING)  # it would log each file that is skipped, without its name
    try:
        return _run(arguments)
    finally:
        decoders.setLevel(logging.NOTSET)
        signal.signal(signal.SIGINT, before)


def _run(arguments: argparse.Namespace) -> int:
    from mmhandlers.cli.batch.cache import open_cache
    from mmhandlers.cli.batch.files import Files
    from mmhandlers.cli.batch.folder import Patterns
    from mmhandlers.cli.batch.job import Job
    from mmhandlers.cli.batch.ledger import Wishes
    from mmhandlers.cli.batch.results import open_results
    from mmhandlers.cli.batch.source import Source
    from mmhandlers.cli.batch.stores import journal_path

    out, table = arguments.out.resolve(), _table(arguments)
    link = arguments.out.parent.resolve() / arguments.out.name
    others = [each.resolve() for each in (arguments.npy, arguments.markdown) if each]
    wishes = Wishes(arguments.update, arguments.prune, arguments.retry_failed)
    with open_results(out, wishes) as results, open_cache(out) as cache:
        source = Source(
            arguments.input,
            table,
            dict(arguments.option),
            Files(cache),
            [out, link, journal_path(out), *others],
            Patterns(arguments.include),
            Patterns(arguments.exclude),
            arguments.encoding,
            per_page=arguments.per_page,
            wants_figures=bool(arguments.markdown),
            has_own_task=":" in (arguments.task or ""),
        )
        if not (table or source.is_folder or source.files.kind(str(arguments.input.absolute()))):
            raise InputError(
                f"{arguments.input} is no image, PDF, recording, video or text, nor a table that batch "
                "reads. Save it as .xlsx, .csv, .tsv, .parquet or .jsonl."
            )
        return Job(arguments, source, results, cache, partial(handler_for, arguments)).run()


def _table(arguments: argparse.Namespace) -> "Table | None":
    """Give the input as a table, if it is one. Excel names its tab-separated export .txt."""
    from mmhandlers.cli.batch.columns import Columns
    from mmhandlers.cli.batch.tables import SUFFIXES, WORKBOOKS, Table

    media = {kind: getattr(arguments, kind) for kind in MEDIA_FLAGS}
    columns = Columns(arguments.id, arguments.text, media, arguments.keep)
    suffix = None if arguments.input.is_dir() else arguments.input.suffix.lower()
    if suffix is not None:
        refuse_flags(arguments, ("include", "exclude"), "a folder")
    if suffix not in WORKBOOKS:
        refuse_flags(arguments, ("sheet",), "a workbook")
    if suffix in SUFFIXES or (suffix == ".txt" and columns.named):
        return Table(arguments.input, columns, arguments.sheet, arguments.encoding)
    refuse_flags(
        arguments, ("id", "text", *MEDIA_FLAGS, "keep"), "a .csv, .tsv, .xlsx, .parquet or .jsonl table"
    )
    return None
