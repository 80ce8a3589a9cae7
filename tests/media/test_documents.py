import hashlib
import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media.documents import open_document, select_pages
from mmhandlers.media.sniff import detect_kind
from tests.media.files import blank_pdf, budget, encode, greys, render


def grey_of(page):
    return round(np.median(np.asarray(page)) / 10) * 10


def rc4(key, data):
    box, j, output = list(range(256)), 0, []
    for i in range(256):
        j = (j + box[i] + key[i % len(key)]) % 256
        box[i], box[j] = box[j], box[i]
    j = 0
    for i, byte in enumerate(data, 1):
        j = (j + box[i]) % 256
        box[i], box[j] = box[j], box[i]
        output.append(byte ^ box[(box[i] + box[j]) % 256])
    return bytes(output)


def encrypted_pdf(password):
    """One empty page under revision 2 of the standard security handler."""
    padding = bytes.fromhex("28BF4E5E4E758A4164004E56FFFA01082E2E00B6D0683E802F0CA9FE6453697A")
    key = hashlib.md5((password + padding)[:32] + bytes(32) + b"\xfc\xff\xff\xff" + b"id").digest()[:5]
    return f"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 72 72]>> endobj
4 0 obj <</Filter/Standard/V 1/R 2/P -4/O<{"00" * 32}>/U<{rc4(key, padding).hex()}>>> endobj
trailer <</Root 1 0 R/Encrypt 4 0 R/ID[(id)(id)]>>
%%EOF""".encode()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    ("name", "options"),
    [("PDF", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"}), ("TIFF", {"big_tiff": True})],
)
def test_pages_render_in_the_order_asked_from_many_threads(name, options):
    data = greys(8, name, **options)
    document = open_document(data, budget(max_request_pixels=1), pages="7, 1-3,2")
    assert (detect_kind(data), document.paged) == ("document", True)
    with ThreadPoolExecutor(4) as pool:
        assert [grey_of(page) for page in pool.map(document.render, document.numbers * 5)] == [
            60,
            0,
            10,
            20,
        ] * 5
    with pytest.raises(MediaError, match="cut short"):
        open_document(data[: len(data) // 2], budget())


def test_tiff_pages_have_their_own_orientation_and_thumbnails_are_not_pages():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for tags in ({274: 6}, {254: 1}, {}, {274: 8}):
            Image.new("L", (40, 30)).save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        document = open_document(file.getvalue(), budget())
    assert [document.render(number).size for number in document.numbers] == [(30, 40), (40, 30), (30, 40)]


def test_pil_image_of_many_pages_is_not_cut_to_one():
    with pytest.raises(MediaError, match="multi-page TIFF"):
        render(Image.open(io.BytesIO(greys(2, "TIFF"))))


def test_random_page_ranges():
    chance, shared = random.Random(0), budget()
    for _ in range(300):
        spans = [sorted(chance.choices(range(1, 31), k=2)) for _ in range(chance.randint(1, 4))]
        parts = [str(a) if a == b else f" {a} -" if b == 30 else f"{a}-{b}" for a, b in spans]
        named = [number for a, b in spans for number in range(a, b + 1)]
        assert list(select_pages(",".join(parts), 30, shared)) == sorted(set(named), key=named.index)


@pytest.mark.parametrize("pages", ["0", "6", "1-6", "3-1", "a", "1,,2", "-2", "1.5", "1 2", "9" * 5000, "6-"])
def test_bad_page_ranges(pages):
    with pytest.raises(MediaError, match="'pages'"):
        select_pages(pages, 5, budget())


@pytest.mark.parametrize("name", ["PDF", "TIFF"])
def test_page_limit_counts_the_selected_pages_of_the_whole_request(name):
    shared, data = budget(max_pages=4), greys(5, name)
    for pages, opened in [(None, None), ("1-3", (1, 2, 3)), ("1-2", None), ("5", (5,))]:
        if opened:
            assert open_document(data, shared, pages=pages).numbers == opened
        else:
            with pytest.raises(LimitError, match="MMHANDLERS_MAX_PAGES"):
                open_document(data, shared, pages=pages)


def test_a_damaged_page_does_not_make_the_others_free():
    shared, data = budget(max_pages=3), greys(3, "TIFF", compression="tiff_adobe_deflate")
    document = open_document(data[:8] + bytes(8) + data[16:], shared)
    with pytest.raises(MediaError, match="damaged"):
        document.render(1)
    assert grey_of(document.render(2)) == 10
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_PAGES"):
        open_document(data, shared)


def test_pdf_resolution():
    letter = blank_pdf(612, 792)
    assert render(letter).size == (1700, 2200)
    assert render(letter, pdf_dpi=72).size == (612, 792)
    assert render(blank_pdf(14400, 7200)).size == (4948, 2474)
    for cap in (1, 784, 100_000):
        page = open_document(letter, budget()).render(1, cap)
        assert cap * 0.9 <= page.width * page.height <= cap


def test_pixel_limit_covers_pages_and_the_images_inside_a_pdf():
    scan = encode(Image.new("L", (1000, 1000)), "PDF", resolution=2000)
    for data in (blank_pdf(612, 792), scan):
        with pytest.raises(LimitError, match="MMHANDLERS_MAX_IMAGE_PIXELS"):
            render(data, max_image_pixels=100_000)
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_IMAGE_PIXELS"):
        open_document(greys(2, "TIFF"), budget(max_image_pixels=100))


def test_encrypted_pdf_says_so_or_opens():
    data = encrypted_pdf(b"sesame")
    assert open_document(data, budget(), password="sesame").render(1).size == (200, 200)
    for password, message in [(None, "Send its password"), ("wrong", "does not open it")]:
        with pytest.raises(MediaError, match=message):
            open_document(data, budget(), password=password)


def test_rendering_stops_at_the_deadline():
    shared = budget()
    document = open_document(greys(2, "PDF"), shared)
    shared.deadline = 0
    with pytest.raises(LimitError, match="MMHANDLERS_REQUEST_TIMEOUT"):
        document.render(1)
