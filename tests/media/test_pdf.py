"""A page is what a viewer would draw, or the reply says what stood in the way."""

import numpy as np
import pytest

from mmhandlers.media.documents import open_document
from mmhandlers.media.notes import notes_of
from tests.media.files import budget, distance, render
from tests.media.pdfs import CARD, not_embedded, pdf, receipt, stream, typed

NOTE = typed("Delivery note 4471", "The total is 386.20 euros.")
SCRIPTS = [
    ("합계 금액 삼백 원", b"Korea1", b"UniKS-UCS2-H"),
    ("发票总额 三百八十六元", b"GB1", b"UniGB-UCS2-H"),
    ("發票總額", b"CNS1", b"UniCNS-UCS2-H"),
    ("ごうけい 合計", b"Japan1", b"UniJIS-UCS2-H"),
]


def has_ink(page):
    """In the lower half, where the text in question stands."""
    return np.asarray(page)[page.height // 2 :].min() < 128


@pytest.mark.parametrize("beside", [b"", NOTE])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script[1].decode())
def test_text_in_a_font_that_is_not_embedded_is_drawn_or_warned_of(script, beside):
    page = render(not_embedded(*script, beside=beside))
    warnings = notes_of(page).warnings
    assert has_ink(page) or warnings
    assert all("does not embed (Absent)" in each and "MMHANDLERS_FONT_DIR" in each for each in warnings)


def test_glyph_numbers_with_no_font_are_warned_of():
    page = render(not_embedded("\u0a21\u0a22\u0a23\u0a24", b"Identity", b"Identity-H", beside=NOTE))
    assert "does not embed" in notes_of(page).warnings[0]


def test_a_scans_hidden_text_and_the_standard_fonts_raise_nothing():
    for data in (not_embedded(*SCRIPTS[0], beside=b"3 Tr "), pdf(typed("Crème brûlée, 12 £"))):
        assert not notes_of(render(data)).warnings


def test_xfa_forms_and_portfolios_are_named():
    xfa = stream(b'<xdp:xdp xmlns:xdp="http://ns.adobe.com/xdp/"/>')
    form = b"/AcroForm<</Fields[]/XFA 3 0 R>>"
    files = b"/Names<</EmbeddedFiles<</Names[(a.pdf) 3 0 R]>>>>"
    attached = [b"<</Type/Filespec/F(a.pdf)/EF<</F 4 0 R>>>>", stream(pdf(NOTE), b"/Type/EmbeddedFile")]

    def warned(catalog, more):
        return " ".join(open_document(pdf(NOTE, catalog=catalog, more=more), budget()).warnings)

    assert "dynamic XFA form" in warned(b"/NeedsRendering true" + form, [xfa])
    assert "portfolio" in warned(b"/Collection<</View/D>>" + files, attached)
    assert warned(form, [xfa]) == warned(files, attached) == ""  # a static form; an invoice with its XML


@pytest.mark.parametrize(("unit", "written"), [(72, b"72"), (2.5, b"2.5"), (0.5, b".5"), (8, b"3 0 R")])
def test_a_user_unit_gives_the_controls_page(unit, written):
    content = b"%.8f 0 0 %.8f 0 0 cm %s" % (1 / unit, 1 / unit, NOTE)
    data = pdf(content, size=[side / unit for side in CARD], page=b"/UserUnit " + written, more=[b"8"])
    assert distance(render(data), render(pdf(NOTE))) < 0.5


@pytest.mark.parametrize("size", [(227, 6800), (6800, 227), (612, 3000)])
def test_a_long_page_keeps_its_resolution(size):
    page = render(pdf(NOTE, size=size))
    assert (
        page.width / size[0] * 72
        == pytest.approx(page.height / size[1] * 72, abs=1)
        == pytest.approx(190, abs=11)
    )


def test_an_index_keeps_its_small_pages_and_is_told():
    page = open_document(receipt(), budget(), as_viewed=False).render(1)
    assert page.height == 3500 and "EMBED_AS_VIEWED" in notes_of(page).warnings[0]
