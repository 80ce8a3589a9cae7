"""Runs commands, one JSON line each, in a process that can reach only the stand-in at HF_ENDPOINT."""

import io
import json
import os
import sys
import traceback

STRAYS = []


def only_loopback(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host != "127.0.0.1":
            STRAYS.append(str(host))  # a library may swallow the error
            raise RuntimeError(f"A test tried to reach {host}")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def serve():
    sys.addaudithook(only_loopback)
    from huggingface_hub import constants

    # No variable sets these.
    constants.INFERENCE_ENDPOINTS_ENDPOINT = f"{os.environ['HF_ENDPOINT']}/v2"
    constants.INFERENCE_CATALOG_ENDPOINT = f"{os.environ['HF_ENDPOINT']}/catalog"

    from mmhandlers.cli.deploy import endpoint, repository
    from tests.cli.commands import command

    endpoint.POLL_SECONDS = repository.COPY_PAUSE_SECONDS = 0
    for line in sys.__stdin__:
        arguments, typed = json.loads(line)
        sys.stdin = io.StringIO() if typed is None else Terminal(typed)
        try:
            status, printed = command(*arguments)
        except Exception:
            status, printed = None, traceback.format_exc()
        print(json.dumps([status, printed, STRAYS]), flush=True)


if __name__ == "__main__":
    serve()
