"""mmhandlers search: print the rows of an index that best match a query."""

import argparse
import base64
import json
import sys
from pathlib import Path
from typing import Any

from mmhandlers.cli.arguments import add_command, add_endpoint, add_pairs, add_task_and_model, at_least, path
from mmhandlers.cli.connection import check_endpoint, handler_for
from mmhandlers.cli.run import read_media
from mmhandlers.errors import InputError

EXAMPLES = """examples:
  mmhandlers search index.parquet --text "an invoice"
  mmhandlers search index.parquet --image boots.jpg --top 3 --model google/siglip-base-patch16-224

The model must be the one that made the index. Unless it is named, it is the one that batch last used for it.
"""


def add_to(commands: Any) -> None:
    summary = "print the rows of an index that best match a text or an image"
    parser = add_command(commands, "search", summary, EXAMPLES, execute)
    parser.add_argument("index", type=path, metavar="INDEX", help="what batch wrote with an embedding model")
    parser.add_argument("--text", help="the words to look for")
    parser.add_argument("--image", help="an image to look for, as a file or URL")
    parser.add_argument("--top", type=at_least(1), default=10, help="how many rows to print; default: 10")
    add_task_and_model(parser)
    add_endpoint(parser)
    add_pairs(parser, "-o", "--option", help="an option for the query, such as instruction=...")


def execute(arguments: argparse.Namespace) -> int:
    from mmhandlers.cli.batch.records import json_bytes
    from mmhandlers.cli.batch.stores import journal_path
    from mmhandlers.cli.search.query import embed_query
    from mmhandlers.cli.search.ranking import Index

    check_endpoint(arguments)
    item = dict(arguments.option) | _content(arguments)
    location = arguments.index.resolve()
    if journal_path(location).exists():
        print(f"A run of batch on {location} is unfinished. Its new rows are not searched.", file=sys.stderr)
    index = Index(location)
    if not (arguments.model or arguments.url):
        _recall_model(arguments, location)
    query = embed_query(handler_for(arguments), item, index)
    for row in index.best(query, arguments.top):
        print(json_bytes(row).decode() if sys.stdout.encoding in (None, "utf-8") else json.dumps(row))
    return 0


def _content(arguments: argparse.Namespace) -> dict[str, str]:
    if not ((arguments.text or "").strip() or arguments.image):
        raise InputError("Nothing to look for: give --text, --image or both.")
    content = {"text": arguments.text} if arguments.text else {}
    if arguments.image:
        source = read_media(arguments.image)
        content["image"] = source if isinstance(source, str) else base64.b64encode(source).decode()
    return content


def _recall_model(arguments: argparse.Namespace, index: Path) -> None:
    from mmhandlers.cli.batch.cache import cache_path, open_cache
    from mmhandlers.cli.batch.setup import names_a_model

    if not names_a_model(arguments) and cache_path(index).exists():
        with open_cache(index) as cache:
            notes = cache.notes()
        arguments.model, arguments.task = notes.get("model", ""), notes.get("task")
    if not names_a_model(arguments):
        raise InputError(f"Name the model that made {index}, with --model or --url.")
