"""Download a URL: from public or allowed hosts only, within one deadline and one size cap.

The socket is ours, so the address checked is the address used, and a timer can cut it at any stage.
http.client, unlike requests, reads no proxy settings or .netrc and logs no URL.
"""

import base64
import functools
import gzip
import http.client
import ipaddress
import socket
import ssl
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO
from urllib.parse import unquote_to_bytes, urljoin

import requests.utils
from requests_hardened.ip_filter import EXTRA_BLOCKED_NET_RANGES  # type: ignore[import-untyped]
from urllib3.util import Url, parse_url

from mmhandlers.errors import InferenceError, MediaError
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import failing_as
from mmhandlers.media.stalls import Download, stalls

PORTS = {"http": 80, "https": 443}
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"User-Agent": "mmhandlers", "Accept": "*/*", "Accept-Encoding": "identity", "Connection": "close"}
CHUNK_BYTES = 1 << 18
PROGRESS_BYTES = 1 << 12  # less than this is a drip
SPILL_BYTES = 1 << 25  # more waits on disk, so that an endless body is refused without filling memory
MAX_URL_CHARS = 16_384
WATCH_SECONDS = 0.1
# Azure's platform address is in a public range, yet is internal to each machine.
BLOCKED_NETWORKS = (*EXTRA_BLOCKED_NET_RANGES, ipaddress.ip_network("168.63.129.16/32"))

INVALID = "the URL, or one that it redirects to, is not a valid http(s) URL. Check it."
BROKEN = "the download broke off or was not valid HTTP. Try again, or send the file as base64."
NOT_TRUSTED = "the server's TLS certificate or handshake is not valid. Use another host."
SILENT = "the URL's server has stopped answering. Try again in a minute, or send the file as base64."


def fetch(url: str, budget: Budget) -> bytes:
    """The body that `url` leads to. Every redirect passes the same checks as the first URL."""
    if not budget.settings.fetch_urls:
        raise MediaError("fetching URLs is turned off by MMHANDLERS_FETCH_URLS. Send the file as base64.")
    deadline = min(budget.deadline, time.monotonic() + budget.settings.fetch_timeout)
    with _ending_by(deadline, budget), failing_as(BROKEN), stalls.watching(budget) as download:
        for _ in range(budget.settings.max_redirects + 1):
            target = _parse(url)
            with _get(target, budget, deadline) as response:
                location = response.getheader("Location")
                if response.status not in REDIRECTS or not location:
                    return _read_body(response, budget, download)
            # http.client reads headers as Latin-1, but servers write UTF-8.
            url = urljoin(target.url, location.encode("latin-1").decode(errors="surrogateescape"))
    raise budget.refusal("max_redirects", "the URL redirects more than {} times", "Send the final URL")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.is_site_local:
            return False
        ip = ip.ipv4_mapped or ip
    special = ip.is_multicast or ip.is_reserved or any(ip in network for network in BLOCKED_NETWORKS)
    return ip.is_global and not special


@contextmanager
def _ending_by(deadline: float, budget: Budget) -> Iterator[None]:
    """Past the deadline any outcome is a timeout, since a socket that was cut looks like a body's end."""
    try:
        yield
    except MediaError:
        if time.monotonic() < min(deadline, budget.deadline):
            raise
    budget.check_time()
    if time.monotonic() >= deadline:
        raise budget.refusal("fetch_timeout", "the download took more than {} seconds", "Send it as base64")


def _parse(url: str) -> Url:
    with failing_as(INVALID):
        target = parse_url(url) if len(url) <= MAX_URL_CHARS else Url()
    if target.scheme not in PORTS or not target.host:
        raise MediaError(INVALID)
    return target


@contextmanager
def _get(url: Url, budget: Budget, deadline: float) -> Iterator[http.client.HTTPResponse]:
    host, port = str(url.host).strip("[]"), url.port or PORTS[str(url.scheme)]
    headers = {**HEADERS, "Host": str(url.netloc)}
    if url.auth:
        credentials = unquote_to_bytes(url.auth if ":" in url.auth else f"{url.auth}:")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
    with ExitStack() as opened:
        with _answering(f"{host}:{port}", budget, deadline) as answer_by:
            addresses = _permitted_addresses(host, port, budget, answer_by)
            connection = opened.enter_context(closing(http.client.HTTPConnection(host, port)))
            connection.sock = _connect(addresses, port, answer_by)
            handle = opened.enter_context(connection.sock.dup())  # TLS takes the original over
            with _cut_at(answer_by, budget, handle):
                if url.scheme == "https":
                    with failing_as(NOT_TRUSTED):
                        connection.sock = tls_context().wrap_socket(connection.sock, server_hostname=host)
                connection.request("GET", url.request_uri, headers=headers)
                response = opened.enter_context(connection.getresponse())
        with _cut_at(deadline, budget, handle):
            yield response


@contextmanager
def _answering(host: str, budget: Budget, deadline: float) -> Iterator[float]:
    """Give the time by which a host's headers are due, and note whether it kept to it."""
    began, usual = time.monotonic(), budget.settings.fetch_timeout
    answer_by = min(deadline, began + stalls.patience(host, usual))
    try:
        yield answer_by
    except Exception:
        if time.monotonic() < answer_by:
            raise
    if time.monotonic() < answer_by:
        return stalls.answered(host)
    if answer_by - began > usual / 2:  # not if the time had gone on something else
        stalls.timed_out(host)
    raise MediaError(SILENT)


def _permitted_addresses(host: str, port: int, budget: Budget, deadline: float) -> list[str]:
    allowed = {entry.lower() for entry in budget.settings.allowed_media_hosts}
    if allowed and allowed.isdisjoint({host, f"[{host}]", f"{host}:{port}", f"[{host}]:{port}"}):
        raise MediaError(
            "the URL leads to a host that is not in MMHANDLERS_ALLOWED_MEDIA_HOSTS. Send the file as base64."
        )
    addresses = [address for address in _resolve(host, port, deadline) if allowed or is_public(address)]
    if not addresses:  # one text for both causes, so that it does not tell which internal names exist
        raise MediaError(
            "the URL's host is unknown or has no public address. Check the URL; "
            "a private host must be listed in MMHANDLERS_ALLOWED_MEDIA_HOSTS."
        )
    return addresses


def _resolve(host: str, port: int, deadline: float) -> list[str]:
    """Look a name up in a thread, because getaddrinfo has no timeout."""
    addresses: Future[list[str]] = Future()

    def look_up() -> None:
        try:
            answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, ValueError):
            answers = []
        addresses.set_result(list(dict.fromkeys(str(answer[4][0]) for answer in answers)))

    threading.Thread(target=look_up, daemon=True).start()
    return addresses.result(deadline - time.monotonic())


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    for tried, address in enumerate(addresses):
        # An address that never answers must leave time for the next.
        patience = (deadline - time.monotonic()) / min(len(addresses) - tried, 4)
        with suppress(OSError):
            connected = socket.create_connection((address, port), patience)
            connected.settimeout(None)
            return connected
    raise MediaError("the URL's server cannot be reached. Check the URL, or send the file as base64.")


@contextmanager
def _cut_at(deadline: float, budget: Budget, connected: socket.socket) -> Iterator[None]:
    """Shut the socket at the deadline, or once the caller has left. A timeout starts anew with each byte."""
    ended = threading.Event()

    def cut() -> None:
        while (left := min(deadline, budget.deadline) - time.monotonic()) > 0:
            if ended.wait(min(left, WATCH_SECONDS)):
                return
        with suppress(OSError):
            connected.shutdown(socket.SHUT_RDWR)

    timer = threading.Thread(target=cut, daemon=True)
    timer.start()
    try:
        yield
    finally:
        ended.set()
        timer.join()


@functools.cache
def tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(requests.utils.DEFAULT_CA_BUNDLE_PATH)  # slim images have no system roots
    return context


def _read_body(response: http.client.HTTPResponse, budget: Budget, download: Download) -> bytes:
    if response.status not in (200, 203):
        raise MediaError(
            f"the URL's server answered HTTP {response.status}. Check that the URL is open to all."
        )
    budget.check_file(response.length or 0)
    # Object stores send a file that was stored compressed as it is, whatever was asked for.
    encoding = response.getheader("Content-Encoding", "").strip().lower()
    stream = gzip.GzipFile(fileobj=response) if encoding in ("gzip", "x-gzip") else response
    with tempfile.SpooledTemporaryFile(SPILL_BYTES) as body:
        while chunk := stream.read1(CHUNK_BYTES):
            budget.check_time()
            budget.check_file(body.tell() + len(chunk))
            if body.tell() % PROGRESS_BYTES + len(chunk) >= PROGRESS_BYTES:
                download.heard = time.monotonic()
            _keep(chunk, body)
        if response.length:  # bytes that were promised and never came
            raise MediaError(BROKEN)
        budget.spend_file(body.tell())
        body.seek(0)
        return body.read()


def _keep(chunk: bytes, body: IO[bytes]) -> None:
    try:
        body.write(chunk)
    except OSError as error:
        raise InferenceError(
            f"The server could not store a download in its temporary folder: {error.strerror}."
        ) from None
