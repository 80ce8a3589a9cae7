"""Send request bodies to a deployed endpoint, waiting while it wakes or is busy."""

import logging
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from mmhandlers.errors import InferenceError, InputError

logger = logging.getLogger(__name__)

NOT_NOW = (429, 502, 503, 504)
WAKING_TRIES, LONGEST_PAUSE_SECONDS = 40, 30  # about 18 minutes in all
TIMEOUT_SECONDS = (30, 3600)  # to connect, and for a reply that may queue behind others
HINTS = {
    401: "Give its token with --token.",
    403: "Give a token that may call it with --token.",
    **dict.fromkeys((404, 405), "Check the URL."),
}


class Refused(InferenceError):
    """The endpoint is up, and failed this body. It may answer another."""


class _Patience(Retry):
    def sleep(self, response: Any = None) -> None:
        if len(self.history) == 3:
            logger.info("The endpoint is waking, busy or out of reach. Still trying.")
        super().sleep(response)


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise InputError("Invalid --url: it should start with https:// or http://.")
        if token and not (token.isascii() and token.isprintable()):
            raise InputError("Invalid token: it holds a line break or another odd character. Copy it again.")
        # It would log every try, with the URL.
        logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
        self.url = url
        self.headers = {
            "Accept": "application/json",
            **({"Authorization": f"Bearer {token}"} if token else {}),
        }

    def __call__(self, body: Any) -> Any:
        response = self._post(body)
        status = response.status_code
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if status == 200 and reply is not None:
            return reply
        said = str(reply.get("error", ""))[:500] if isinstance(reply, dict) else "The reply is not JSON."
        message = f"The endpoint answered HTTP {status}. {said} {HINTS.get(status, '')}".strip()
        raise (Refused if status in (400, 413, 422, 500) else InferenceError)(message)

    def _post(self, body: Any) -> requests.Response:
        patience = _Patience(
            total=WAKING_TRIES,
            connect=4,
            read=2,
            other=0,
            status_forcelist=NOT_NOW,
            allowed_methods=None,  # a request changes nothing, so a POST may be repeated
            backoff_factor=0.5,
            backoff_max=LONGEST_PAUSE_SECONDS,
            raise_on_status=False,
        )
        try:
            with requests.Session() as session:
                session.mount(f"{urlsplit(self.url).scheme}://", HTTPAdapter(max_retries=patience))
                return session.post(
                    self.url, json=body, headers=self.headers, timeout=TIMEOUT_SECONDS, allow_redirects=False
                )
        except (requests.RequestException, ValueError) as error:
            raise InferenceError(
                f"Could not reach the endpoint ({type(error).__name__}). Check the URL, and that it is "
                "running."
            ) from None
