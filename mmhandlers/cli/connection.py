"""Reach the model that a command names: a local one, or an endpoint."""

import argparse
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import mmhandlers
from mmhandlers.errors import InputError

HUB_ENDPOINTS = ".endpoints.huggingface.cloud"


def check_endpoint(arguments: argparse.Namespace) -> None:
    if arguments.url and (arguments.task or arguments.model):
        raise InputError(
            "Give --url, or --task and --model, not both: an endpoint has its own task and model."
        )


def handler_for(arguments: argparse.Namespace) -> Callable[[Any], Any]:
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
