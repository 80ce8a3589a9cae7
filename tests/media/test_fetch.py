import gzip
import logging
import shutil
import socket
import ssl
import subprocess
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media import fetch
from mmhandlers.media.sources import read_source
from tests.media.files import budget, memory_at_each_payment
from tests.media.server import reply, serve

PUBLIC, OTHER_PUBLIC = "93.184.216.34", "93.184.216.35"


@pytest.fixture
def net(monkeypatch):
    """A stubbed resolver and connector: whatever address is dialled, only the test's server is reached."""
    with serve({"/file": reply(b"content")}) as server:
        state = SimpleNamespace(server=server, routes=server.routes, dialled=[], dead=set())
        state.names = {"media.test": lambda: [PUBLIC]}

        def resolve(host, port, **_):
            addresses = state.names[host]() if host in state.names else [host]
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in addresses]

        def connect(target, timeout):
            address = resolve(*target)[0][4][0]
            state.dialled.append(address)
            if address in state.dead:
                raise ConnectionRefusedError
            connected = socket.socket()
            connected.connect(server.server_address)
            return connected

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        monkeypatch.setattr(socket, "create_connection", connect)
        yield state


def get(url="http://media.test/file", **settings):
    return read_source(url, budget(**settings))


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.1", "192.168.1.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"),
        *("::1", "::", "fd00::1", "fe80::1", "fec0::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1"),
        "2002:a00:1::",
    ],
)
def test_private_addresses_are_never_dialled(net, address):
    net.names["media.test"] = lambda: [address]
    for host in ("media.test", f"[{address}]" if ":" in address else address):
        with pytest.raises(MediaError, match="no public address"):
            get(f"http://{host}/file")
    assert net.dialled == []


def test_redirect_to_a_private_address_is_refused(net):
    net.routes["/hop"] = reply(status=302, Location="http://10.0.0.1/file")
    with pytest.raises(MediaError, match="no public address"):
        get("http://media.test/hop")
    assert net.dialled == [PUBLIC]


def test_name_that_resolves_differently_the_second_time(net):
    answers = iter([[PUBLIC], ["10.0.0.1"]])
    net.names["media.test"] = lambda: next(answers)
    assert get() == b"content"
    assert net.dialled == [PUBLIC]
    assert "Host: media.test\n" in net.server.requests[0]


def test_every_public_answer_is_tried(net):
    net.names["media.test"] = lambda: [PUBLIC, "10.0.0.1", OTHER_PUBLIC]
    net.dead = {PUBLIC}
    assert get() == b"content"
    assert net.dialled == [PUBLIC, OTHER_PUBLIC]


def test_host_list_admits_private_hosts_and_no_others(net):
    net.names["store.test"] = lambda: ["10.0.0.1"]
    net.routes["/hop"] = reply(status=301, Location="http://media.test/file")
    assert get("HTTP://Store.test/file", allowed_media_hosts="STORE.test") == b"content"
    for url in ("store.test/hop", "media.test/file", "store.test@media.test/", "media.test\\@store.test/"):
        with pytest.raises(MediaError, match="not in MMHANDLERS_ALLOWED_MEDIA_HOSTS"):
            get(f"http://{url}", allowed_media_hosts="store.test")
    with pytest.raises(MediaError, match="not in MMHANDLERS_ALLOWED_MEDIA_HOSTS"):
        get("http://store.test:81/file", allowed_media_hosts="store.test:80")
    assert set(net.dialled) == {"10.0.0.1"}


def test_fetching_can_be_turned_off(net):
    with pytest.raises(MediaError, match="MMHANDLERS_FETCH_URLS"):
        get(fetch_urls=False)
    assert net.dialled == []


def test_redirects_are_followed_up_to_the_limit_and_only_to_http(net):
    net.routes["/one"] = [reply(status=307, Location="file", Content_Length=9), 5]  # a body that never comes
    net.routes["/two"] = reply(status=302, Location="/one")
    net.routes["/disk"] = reply(status=302, Location="file:///picture.png")
    assert get("http://media.test/two", max_redirects=2, fetch_timeout=4) == b"content"
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_REDIRECTS"):
        get("http://media.test/two", max_redirects=1)
    with pytest.raises(MediaError, match="not a valid http"):
        get("http://media.test/disk")


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", reply(Content_Length=None)])
def test_slow_drip_ends_at_the_deadline(net, start):
    net.routes["/file"] = [start, *[b"x", 0.05] * 200]
    began = time.monotonic()
    with pytest.raises(LimitError, match="MMHANDLERS_FETCH_TIMEOUT"):
        get(fetch_timeout=0.3)
    assert time.monotonic() - began < 5


def test_slow_resolver_ends_at_the_requests_deadline(net):
    net.names["media.test"] = lambda: time.sleep(10) or []
    began = time.monotonic()
    with pytest.raises(LimitError, match="MMHANDLERS_REQUEST_TIMEOUT"):
        get(request_timeout=0.2)
    assert time.monotonic() - began < 5


@pytest.mark.parametrize("kind", ["stated", "unstated", "gzip"])
def test_size_cap_holds_while_streaming(net, kind):
    large = bytes(20_000_000)
    net.routes["/file"] = {
        "stated": lambda: reply(Content_Length=10**12),
        "unstated": lambda: reply(large, Content_Length=None),
        "gzip": lambda: reply(gzip.compress(large), Content_Encoding="gzip"),
    }[kind]()
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="MMHANDLERS_MAX_FILE_BYTES"):
            get(max_file_bytes=100_000)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_gzip_and_chunked_bodies_are_read(net):
    net.routes["/gzip"] = reply(gzip.compress(b"content"), Content_Encoding="gzip")
    net.routes["/chunks"] = reply(b"2\r\nab\r\n0\r\n\r\n", Content_Length=None, Transfer_Encoding="chunked")
    assert (get("http://media.test/gzip"), get("http://media.test/chunks")) == (b"content", b"ab")


@pytest.mark.parametrize(
    "answer",
    [
        reply(b"half", Content_Length=8),
        reply(b"4\r\nhalf\r\n", Content_Length=None, Transfer_Encoding="chunked"),
        reply(gzip.compress(b"content")[:-6], Content_Encoding="gzip"),
        reply(b"part", status=206),
        reply(b"secret", status=404),
        reply(status=302, Location="http://[secret"),
        b"secret\r\n",
    ],
)
def test_bad_answers_are_errors_that_hold_no_secret(net, caplog, answer):
    net.routes["/file"] = answer
    with caplog.at_level(logging.DEBUG), pytest.raises(MediaError) as raised:
        get("http://user:secret@media.test/file?token=secret")
    assert "secret" not in str(raised.value) + caplog.text


def test_credentials_do_not_follow_a_redirect_to_another_host(net):
    net.routes["/hop"] = reply(status=302, Location=f"//{OTHER_PUBLIC}/file")
    assert get("http://user:pass@media.test/hop") == b"content"
    assert ["Basic dXNlcjpwYXNz" in head for head in net.server.requests] == [True, False]


def test_spaces_and_accents_in_a_url_are_encoded(net):
    net.routes["/caf%C3%A9%20menu"] = reply(b"menu")
    net.routes["/hop"] = reply(status=302, Location="/café menu")
    assert get("http://media.test/café menu#top") == get("http://media.test/hop") == b"menu"


def test_a_download_is_paid_for_before_it_is_in_memory(net, monkeypatch):
    monkeypatch.setattr(fetch, "SPILL_BYTES", 1000)
    net.routes["/file"] = reply(bytes(5_000_000))
    held = memory_at_each_payment("http://media.test/file")
    assert len(held) == 1 and held[0] < 2_000_000


def test_a_download_ends_when_its_request_is_abandoned(net):
    net.routes["/file"] = reply(bytes(4 * fetch.CHUNK_BYTES))
    shared, checks = budget(), []

    def abandon(size):
        checks.append(size)
        shared.deadline = 0

    shared.check_file = abandon
    with pytest.raises(LimitError, match="MMHANDLERS_REQUEST_TIMEOUT"):
        read_source("http://media.test/file", shared)
    assert len(checks) == 1


def test_threads_share_one_byte_budget(net):
    shared = budget(max_request_bytes=3 * len(b"content"))
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(read_source, "http://media.test/file", shared) for _ in range(4)]
    assert sorted(isinstance(attempt.exception(), LimitError) for attempt in tries) == [False] * 3 + [True]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_checks_the_certificate_and_its_name(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setattr(fetch, "tls_context", fetch.tls_context.__wrapped__)
    loopback = (socket.AF_INET, socket.SOCK_STREAM, 6, "")
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, port, *a, **k: [(*loopback, ("127.0.0.1", port))])
    hosts = {"allowed_media_hosts": "localhost 127.0.0.1"}
    with serve({"/file": reply(b"content")}, tls) as server:
        with pytest.raises(MediaError, match="TLS"):
            get(f"https://localhost:{server.port}/file", **hosts)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert get(f"https://localhost:{server.port}/file", **hosts) == b"content"
        with pytest.raises(MediaError, match="TLS"):
            get(f"https://{server.host}/file", **hosts)
