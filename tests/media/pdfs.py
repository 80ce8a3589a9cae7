"""PDFs written by hand, for what no library will write."""

import zlib

HELVETICA = b"/Subtype/Type1/BaseFont/Helvetica"
CARD = (288, 144)


def stream(content, keys=b""):
    content = zlib.compress(content)
    return b"<<%s/Filter/FlateDecode/Length %d>>\nstream\n%s\nendstream" % (keys, len(content), content)


def pdf(*contents, size=CARD, page=b"", catalog=b"", font=HELVETICA, resources=b"", more=()):
    """A page for each of `contents`, with the fonts /F and /H. The objects in `more` are numbered from 3."""
    first = 3 + len(more)
    kids = b" ".join(b"%d 0 R" % (first + 2 * number) for number in range(len(contents)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalog,
        b"<</Type/Pages/Count %d/Kids[%s]>>" % (len(contents), kids),
        *more,
    ]
    fonts = b"/Font<</F<</Type/Font%s>>/H<</Type/Font%s>>>>" % (font, HELVETICA)
    for content in contents:
        keys = b"/MediaBox[0 0 %g %g]/Resources<<%s%s>>%s" % (*size, fonts, resources, page)
        objects += [
            b"<</Type/Page/Parent 2 0 R%s/Contents %d 0 R>>" % (keys, len(objects) + 2),
            stream(content),
        ]
    body, table = b"%PDF-1.7\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, text in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, text)
    return (
        body
        + table
        + b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, len(body))
    )


def typed(*lines, top=130, points=12):
    shown = b" ".join(b"(%s) '" % line.encode("latin-1") for line in lines)
    return b"BT /H %g Tf %g TL 14 %g Td %s ET " % (points, points * 1.4, top, shown)


def not_embedded(words, collection=b"Korea1", cmap=b"UniKS-UCS2-H", beside=b""):
    about = b"<</Type/FontDescriptor/FontName/Absent/Flags 6/FontBBox[0 -200 1000 900]/StemV 80>>"
    font = (
        b"/Subtype/Type0/BaseFont/Absent/Encoding/%s/DescendantFonts[<</Type/Font/Subtype/CIDFontType2"
        b"/BaseFont/Absent/FontDescriptor 3 0 R"
        b"/CIDSystemInfo<</Registry(Adobe)/Ordering(%s)/Supplement 1>>>>]"
    ) % (cmap, collection)
    text = b"BT /F 18 Tf 14 40 Td <%s> Tj ET" % words.encode("utf-16-be").hex().encode()
    return pdf(beside + text, font=font, more=[about])


def nested_forms(depth, *other_pages):
    """Its first page draws 10 ** depth squares, and PDFium keeps each in memory."""
    keys = b"/Type/XObject/Subtype/Form/BBox[0 0 612 792]"
    inner = b"/Resources<</XObject<</X %d 0 R>>>>"
    forms = [stream(b"/X Do\n" * 10, keys + inner % (4 + number)) for number in range(depth)]
    forms.append(stream(b"9 9 9 9 re f", keys))
    return pdf(b"/X Do", *other_pages, size=(612, 792), resources=b"/XObject<</X 3 0 R>>", more=forms)


def strokes(count, *other_pages):
    return pdf(b"0 0 m 612 792 l S\n" * count, *other_pages, size=(612, 792))


def numbered(count):
    return pdf(*(typed(f"Page {n}", top=700 - n, points=90) for n in range(count)), size=(612, 792))


def receipt(lines=600):
    items = (f"Item {number:03}  wood screws 4x40  {number * 0.37:.2f}" for number in range(lines))
    return pdf(typed(*items, top=lines * 11.3, points=8), size=(227, lines * 11.3 + 10))
