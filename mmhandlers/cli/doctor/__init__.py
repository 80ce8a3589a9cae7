"""mmhandlers doctor: find what would fail on the host."""

import argparse
from typing import Any

from mmhandlers.cli.arguments import add_command, path
from mmhandlers.errors import InputError

EXAMPLES = """examples:
  mmhandlers doctor ./my-model
  mmhandlers doctor ./my-model --run
"""


def add_to(commands: Any) -> None:
    summary = "find what would fail on Inference Endpoints, without loading the weights"
    parser = add_command(commands, "doctor", summary, EXAMPLES, execute)
    parser.add_argument("folder", type=path, metavar="DIR", help="the model folder, as it will be uploaded")
    parser.add_argument("--run", action="store_true", help="also load the model and send it a request")


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.folder.is_dir():
        raise InputError(f"{arguments.folder} is not a folder. Name the one that `mmhandlers pack` wrote to.")
    from mmhandlers.cli.doctor.examination import examine
    from mmhandlers.cli.doctor.trial import try_handler

    report = examine(arguments.folder)
    if arguments.run and not report.faults:
        try_handler(arguments.folder, report)
    print(report)
    return int(bool(report.faults))
