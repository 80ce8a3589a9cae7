import base64
import os
import random
import textwrap
from urllib.parse import quote

import pytest

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media.sources import read_source
from tests.media.files import budget, memory_at_each_payment


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "media").mkdir()
    (tmp_path / "media" / "a b.png").write_bytes(b"inside")
    (tmp_path / "media-private").mkdir()
    (tmp_path / "media-private" / "key").write_bytes(b"outside")
    return tmp_path / "media"


def test_base64_as_people_paste_it():
    chance, shared = random.Random(0), budget()
    for _ in range(1000):
        data = chance.choice([b"\xff\xd8\xff", b"\xff\xfb", b"RIFF"]) + chance.randbytes(
            chance.randrange(400)
        )
        text = chance.choice([base64.b64encode, base64.urlsafe_b64encode])(data).decode()
        text = chance.choice([text, text.rstrip("=")])
        width = chance.choice([64, 76])
        lines = [text[start : start + width] for start in range(0, len(text), width)]
        text = chance.choice([quote(text), *(glue.join(lines) for glue in ("", "\n", "\r\n", "\n  ", " "))])
        header = chance.choice(["", " ", "data:;base64,", "DATA:audio/webm;codecs=vp8,opus;BASE64,"])
        assert read_source(header + text + chance.choice(["", "\n"]), shared) == data


def test_damaged_base64_is_refused_not_shifted():
    chance, shared = random.Random(1), budget()
    for _ in range(300):
        text = base64.b64encode(b"RIFF\0\0\xfb\xff\xbf" + chance.randbytes(300)).decode()
        place = chance.randrange(20, 300)
        stray = text[:place] + chance.choice("*.=é-\0") + text[place + 1 :]
        for broken in (stray, text.replace("+", " ")):
            with pytest.raises(MediaError, match="not valid base64") as raised:
                read_source(broken, shared)
            assert text[-12:] not in str(raised.value)


def test_data_uri_without_base64():
    assert read_source("data:image/x-portable-bitmap,P1%201%201%200", budget()) == b"P1 1 1 0"


@pytest.mark.parametrize("source", [b"", "", " ", "data:image/png;base64,"])
def test_empty_source(source):
    with pytest.raises(MediaError, match="empty"):
        read_source(source, budget())


def test_paths_under_the_folder(folder):
    (folder / "link").symlink_to("a b.png")
    (folder.parent / "alias").symlink_to(folder)
    for source in ("a b.png", "link", str(folder / "a b.png"), (folder / "a b.png").as_uri()):
        assert read_source(source, budget(allowed_media_dir=folder)) == b"inside"
        assert read_source(source, budget(allowed_media_dir=folder.parent / "alias")) == b"inside"


def test_every_other_path_gets_one_and_the_same_error(folder):
    secret = folder.parent / "media-private" / "key"
    (folder / "out.png").symlink_to(secret)
    (folder / "door.d").symlink_to(secret.parent)
    (folder / "loop.png").symlink_to("loop.png")
    os.mkfifo(folder / "pipe.png")
    sources = [
        "out.png",
        "door.d/key",
        "loop.png",
        "loop.png/../door.d/key",
        "pipe.png",
        "gone.png",
        ".",
        "a\0.png",
    ]
    sources += ["../media-private/key", str(secret), f"{secret}s", secret.as_uri(), "/no/such/file"]
    attempts = [(source, folder) for source in sources] + [(str(folder / "a b.png"), None)]
    messages = set()
    for source, allowed in attempts:
        with pytest.raises(MediaError, match="MMHANDLERS_ALLOWED_MEDIA_DIR") as raised:
            read_source(source, budget(allowed_media_dir=allowed))
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_byte_limits_hold_for_every_form_and_a_refusal_costs_nothing(folder):
    shared = budget(max_file_bytes=6000, max_request_bytes=10_000, allowed_media_dir=folder)
    (folder / "large").write_bytes(bytes(6001))
    for source in (bytes(6001), base64.b64encode(bytes(6001)).decode(), "large"):
        with pytest.raises(LimitError, match="MMHANDLERS_MAX_FILE_BYTES"):
            read_source(source, shared)
    assert len(read_source(textwrap.fill(base64.b64encode(bytes(6000)).decode(), 64), shared)) == 6000
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_REQUEST_BYTES"):
        read_source(bytes(4001), shared)
    assert len(read_source(bytes(4000), shared)) == 4000


def test_a_file_is_paid_for_before_it_is_in_memory(folder):
    """Or files that are read side by side would all pass the check."""
    (folder / "large").write_bytes(bytes(5_000_000))
    held = memory_at_each_payment("large", allowed_media_dir=folder)
    assert len(held) == 1 and held[0] < 1_000_000
