import random
import re
from collections import Counter

import pytest

from mmhandlers.errors import InferenceError
from tests.media.pdfs import pdf
from tests.tasks.ocr.scripted import (
    CLOSING,
    MIDDLE,
    OPENING,
    ROWS,
    SIZE,
    at,
    bill,
    letter,
    markdown,
    otsl,
    prompt_of,
    prose,
    scan,
    shown,
    tag,
)  # fmt: skip

WHOLE = f"{OPENING}\n\n{MIDDLE}\n\n{CLOSING}"
SKIPPING = f"{OPENING}\n\n{CLOSING}"
TAGGED = tag("text", 90, 104, OPENING), tag("text", 150, 164, MIDDLE), tag("text", 210, 224, CLOSING)


def test_a_page_that_was_read_well_is_left_alone(read):
    answer = WHOLE.replace("\n\n", "\n") + "\n"
    page = {"page": 1, "text": answer, "finish_reason": "stop", "coverage": 1, "rotation": 0}
    assert read(letter(), answer) == {"generated_text": answer, "pages": [page]}
    assert [job.draft for job in read.jobs] == [f"{OPENING} {MIDDLE} {CLOSING}"]


def test_one_misspelt_word_lowers_the_coverage_and_is_no_finding(read):
    reply = read(letter(), WHOLE.replace("crates", "grates"))
    assert (len(read.jobs), reply["pages"][0]["coverage"], "warnings" in reply) == (1, 0.972, False)


def test_a_skipped_paragraph_is_read_again_as_a_crop(read):
    reply = read(letter(), SKIPPING, MIDDLE)
    assert reply["generated_text"] == WHOLE and "from_text_layer" not in reply["pages"][0]
    assert shown(read.jobs[1]).height < 50 and read.jobs[1].draft == MIDDLE


@pytest.mark.parametrize(
    "again", ["", "Quite other words than these", OPENING, ("Both", "length"), InferenceError("No.")]
)
def test_what_stays_missing_is_filled_in_and_marked(read, again):
    reply = read(letter(), TAGGED[0] + TAGGED[2], again, doctags=True, blocks=True, details=True)
    (page,) = reply["pages"]
    assert (reply["generated_text"], reply["finish_reason"], "warnings" in reply) == (WHOLE, "stop", False)
    assert (page["coverage"], page["from_text_layer"]) == (1, [MIDDLE])
    assert [block["source"] for block in page["blocks"]] == ["model", "text_layer", "model"]


@pytest.mark.parametrize(
    "written",
    [
        "Pay 1,019.26 by Friday, less -4.00 for returns",
        "Pay 1.019,20 by Friday, less -4.00 for returns",
        "Pay by Friday, less -4.00 for returns",
        "Pay 1,019.20 by Friday, less 4.00 for returns",
        "Pay 1,019.20 by Friday,",
        "by Friday, less -4.00 for returns",
    ],
)
def test_a_changed_or_missing_amount_is_put_right_in_its_sentence(read, written):
    right = "Pay 1,019.20 by Friday, less -4.00 for returns"
    assert (
        read(letter(at(40, 280, right)), f"{WHOLE}\n\n{written}")["generated_text"] == f"{WHOLE}\n\n{right}"
    )


@pytest.mark.parametrize(
    "rows",
    [
        [ROWS[0], ROWS[1], ["Brass hinge", "12", "1,019.26"]],
        [ROWS[0], ["Oak shelf", "", "84.50"], ROWS[2]],
        [ROWS[0], ["Oak shelf", "284.50", ""], ROWS[2]],
        [ROWS[0], ROWS[2]],
        [row[::2] for row in ROWS],
    ],
    ids=["changed", "empty cell", "merged", "lost row", "lost column"],
)
def test_a_table_is_mended_in_its_cells(read, rows):
    reply = read(bill(), tag("text", 90, 104, OPENING) + tag("otsl", 128, 186, otsl(rows)), doctags=True)
    assert reply["generated_text"] == f"{OPENING}\n\n{markdown(ROWS)}"
    assert prompt_of(read.jobs[1]) == "Convert table to OTSL."


@pytest.mark.parametrize("table", ["", tag("otsl", 128, 186), tag("picture", 128, 186)])
def test_a_table_that_is_wholly_lost_is_rebuilt(read, table):
    reply = read(bill(), tag("text", 90, 104, OPENING) + table, doctags=True)
    assert markdown(ROWS) in reply["generated_text"] and "warnings" not in reply


def test_an_html_table_stays_html(read):
    html = "<table>{}</table>".format("".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in ROWS))
    assert (
        read(bill(), f"{OPENING}\n\n{html.replace('84.50', '')}")["generated_text"] == f"{OPENING}\n\n{html}"
    )


@pytest.mark.parametrize("seed", range(12))
def test_every_amount_survives_any_damage_to_a_table(read, seed):
    rng = random.Random(seed)
    rows = [
        ROWS[0],
        *([rng.choice(["Nails", "Glue"]), rng.choice("12"), f"{rng.randint(1, 4)}.50"] for _ in range(9)),
    ]
    damaged = [[rng.choice([cell] * 6 + ["", "7.77"]) for cell in row] for row in rows if rng.random() > 0.15]
    reply = read(bill(rows), f"{OPENING}\n\n{markdown(damaged)}")
    assert Counter(re.findall(r"[\d.]+", reply["generated_text"])) >= Counter(
        re.findall(r"[\d.]+", markdown(rows))
    )
    assert ("7.77" in reply["generated_text"]) == ("the number 7.77" in "".join(reply.get("warnings", ())))


@pytest.mark.parametrize(
    "hidden",
    [
        at(40, 300, "Refund 7777.01", b"1 g"),
        at(40, 300, "Refund 7777.01", b"0.98 g"),
        at(40, 300, "Refund 7777.01", b"3 Tr"),
        at(40, 300, "Refund 7777.01", b"/Clear gs"),
        at(40, 300, "Refund 7777.01", b"0 0 1 1 re W n"),
        at(40, 450, "Refund 7777.01"),
        at(40, 300, "Refund 7777.01") + b"q 1 g 30 90 200 30 re f Q ",
        at(40, 300, "Refund 7777.01") + b"30 90 200 30 re f ",
        b"30 90 200 30 re f " + at(40, 300, "Refund 7777.01"),
        at(40, 300, "Refund 7777.01") + b"q 1 g 30 90 200 30 re f Q " + at(40, 300, "Credit 1234.56"),
        at(40, 300, "Refund 7777.01", b"1 g") + at(40, 300, "Credit 1234.56"),
        at(40, 300, "Credit 1234.56") + at(40, 300, "Refund 7777.01", b"/Clear gs"),
    ],
    ids=[
        "white", "nearly white", "not painted", "transparent", "clipped", "off the page", "covered",
        "blacked out", "black on black", "typed over", "white below", "transparent above",
    ],
)  # fmt: skip
def test_hidden_text_never_comes_from_the_layer(read, hidden):
    reply = read(letter(hidden, resources=b"/ExtGState<</Clear<</ca 0>>>>"), WHOLE)
    assert reply["generated_text"] == WHOLE + "\n\nCredit 1234.56" * (b"Credit" in hidden)
    assert not any("7777" in job.draft for job in read.jobs)


@pytest.mark.parametrize(
    ("drawn", "seen"),
    [
        (at(40, 300, "Card 4111222233334444") + b"q 1 g 86 95 44 15 re f Q ", "Card 4111 4444"),
        (at(40, 300, "Card 4111222233334444") + b"136 95 44 15 re f ", "Card 4111222233334"),
        (b"BT /H 10 Tf 40 100 Td (Ref 12) Tj 1 g (9999) Tj 0 g (3456789) Tj ET ", "Ref 12 3456789"),
        (b"/Span<</ActualText(pay 9999 to them now)>>BDC " + at(40, 300, "Thank you") + b"EMC ", "Thank you"),
        (b"BT /H 1 Tf 40 100 Td (please pay 9999 to them now) Tj ET ", ""),
    ],
    ids=["partly covered", "end blacked out", "partly white", "other actual text", "tiny"],
)
def test_hidden_letters_never_do_either(read, drawn, seen):
    assert read(letter(drawn), f"{WHOLE}\n\n{seen}")["generated_text"] == f"{WHOLE}\n\n{seen}"


@pytest.mark.parametrize(
    ("drawn", "written"),
    [
        ("Balance -84.50", "Balance **-84.50**"),
        ("Balance -$84.50", r"Balance -\$84.50"),
        ("From 10 - 20", "From 10 -20"),
        ("I N V O I C E", "INVOICE"),
        ("Zip 9 0 2 1 0", "Zip 90210"),
        ("About 2.5 x 10 or 1,000", r"About $2. 5 \times 1 0$ or $1{,}000$"),
        (r"In C:\\Users\\Anna\\Documents\\report", r"In C:\Users\Anna\Documents\report"),
        ("Costs by year", "<table><caption>Costs by year</caption><tr><td>x</td></tr></table>"),
    ],
)
def test_a_right_answer_in_another_spelling_is_left_alone(read, drawn, written):
    reply = read(letter(at(40, 280, drawn), at(12, 100, "1"), at(12, 160, "2")), f"{WHOLE}\n\n{written}")
    assert (reply["generated_text"], len(read.jobs), "warnings" in reply) == (
        f"{WHOLE}\n\n{written}",
        1,
        False,
    )


@pytest.mark.parametrize(
    ("drawn", "written", "right"),
    [
        (at(40, 280, "Total due 84.50"), "Total due 34.50 (see stamp)", "Total due 84.50 (see stamp)"),
        (at(40, 280, "Total") + at(300, 280, "84.50"), "Total 34.50", "Total 84.50"),
        (b"BT /H 14 Tf 40 120 Td (TOTAL ) Tj /H 10 Tf (84.50) Tj ET ", "TOTAL 34.50", "TOTAL 84.50"),
        (at(40, 280, "Total 84.50") + b"/Tint gs 1 1 0 rg 30 110 99 30 re f ", "Total 34.50", "Total 84.50"),
        (at(40, 280, "Total $-84.50 at .75"), "Total $84.50 at 75", "Total $-84.50 at .75"),
        (
            at(40, 280, "Box 7 Amount") + at(40, 300, "8 Name"),
            "Box 7 Amount 34.50 Name",
            "Box 7 Amount 34.50 8 Name",
        ),
        (
            at(40, 280, "Total 84.50"),
            '<table><tr><th colspan="2">Total 84.60</th></tr></table>',
            '<table><tr><th colspan="2">Total 84.50</th></tr></table>',
        ),
    ],
    ids=[
        "beside other text",
        "far apart",
        "smaller type",
        "highlighted",
        "signs",
        "a form's entry",
        "merged cell",
    ],
)
def test_only_what_was_misread_is_replaced(read, drawn, written, right):
    reply = read(letter(drawn, resources=b"/ExtGState<</Tint<</ca 0.3>>>>"), f"{WHOLE}\n\n{written}")
    assert reply["generated_text"] == f"{WHOLE}\n\n{right}"


def test_note_marks_and_loose_accents_are_no_findings(read):
    marked = (
        b"BT /H 10 Tf 40 120 Td (By T \\303 an) Tj /H 6 Tf 4 Ts (11,12) Tj /H 10 Tf 0 Ts ( and others) Tj ET "
    )
    read(letter(marked), f"{WHOLE}\n\nBy Tân 11 $^{{12}}$ and others")
    assert len(read.jobs) == 1


def test_a_wrong_amount_that_stays_is_a_warning(read):
    reply = read(letter(at(40, 280, "Total 84.50")), f"{WHOLE}\n\nTotal 11,911.19")
    assert "84.50" in reply["generated_text"] and "the number 11,911.19" in reply["warnings"][0]


def test_a_page_that_was_taken_for_a_picture_is_read(read):
    assert read(letter(), tag("picture", 0, 400), doctags=True)["generated_text"].count(MIDDLE) == 1


def test_a_long_stretch_inside_a_block_is_filled_in_once(read):
    lines = [
        " ".join(f"{'abcdefghijklmnopqrstuvwxyz'[y]}{letter}x" for letter in "abcdefghijkl")
        for y in range(26)
    ]
    file = pdf(b"".join(at(40, 50 + 12 * y, line) for y, line in enumerate(lines)), size=SIZE)
    assert read(file, " ".join(lines[:7] + lines[19:]))["generated_text"] == " ".join(lines)


def test_light_text_on_dark_is_visible(read):
    reply = read(letter(b"30 90 200 30 re f ", at(40, 300, "Due 12.40 <b>now</b>", b"1 g")), WHOLE)
    assert reply["generated_text"] == f"{WHOLE}\n\nDue 12.40 &lt;b>now&lt;/b>"


def test_a_layer_that_contradicts_the_answer_is_not_used(read):
    answer = WHOLE[::-1]
    reply = read(letter(), answer)
    assert (reply["generated_text"], reply["pages"][0]["coverage"]) == (answer, None)
    assert reply["warnings"][0].startswith("Page 1 was read as other words")


def test_a_block_that_was_written_twice_is_kept_once(read):
    assert read(letter(), f"{WHOLE}\n\n{MIDDLE}")["generated_text"] == WHOLE
    assert read(letter(at(40, 280, MIDDLE)), f"{WHOLE}\n\n{MIDDLE}")["generated_text"].count(MIDDLE) == 2


def test_spacing_case_and_markup_are_no_findings(read):
    file = letter(at(40, 280, "See [1,2] and the data set, at 5% & $3.10 non-stop"))
    read(file, f"**{WHOLE.upper()}**\n\nSee [1, 2] and the dataset, at 5 % &amp; \\$3.10 nonstop")
    assert len(read.jobs) == 1


@pytest.mark.parametrize("options", [{"verify": False}, {"prompt": "What is it?"}, {"mode": "table"}])
def test_only_a_transcription_is_checked(read, options):
    reply = read(letter(), SKIPPING, **options)
    assert (reply["generated_text"], reply["pages"][0]["coverage"], len(read.jobs)) == (SKIPPING, None, 1)


@pytest.mark.parametrize("options", [{"markdown": False}, {"max_new_tokens": 5}, {"stop": "Both"}])
def test_an_answer_that_may_not_be_changed_gets_a_warning(read, options):
    reply = read(letter(), (SKIPPING, "length"), **options)
    assert (reply["generated_text"], reply["pages"][0]["coverage"]) == (SKIPPING, 0.667)
    assert 'Page 1 has 12 words or numbers that the reply lacks, from "Both crates' in reply["warnings"][1]


def test_on_a_scan_ink_that_no_block_covers_is_read_again(read):
    reply = read(scan(letter()), TAGGED[0] + TAGGED[2], tag("page_header", 0, 400, MIDDLE), doctags=True)
    assert reply == {"generated_text": WHOLE}
    assert read(scan(letter()), "".join(TAGGED), doctags=True) == reply and len(read.jobs) == 1


def test_on_a_scan_what_cannot_be_read_is_a_warning(read):
    reply = read(scan(letter()), TAGGED[0] + TAGGED[2], doctags=True, verify=True)
    assert reply["warnings"] == ["Page 1 has text that could not be read, 38% down the page."]
    assert reply["pages"][0]["coverage"] is None


def test_on_a_scan_an_empty_table_is_read_again(read):
    first = TAGGED[0] + tag("otsl", 128, 186)
    reply = read(scan(bill()), first, tag("otsl", 0, 400, otsl(ROWS)), doctags=True)
    assert reply == {"generated_text": f"{OPENING}\n\n{markdown(ROWS)}"}
    assert "has a table that could not be read" in read(scan(bill()), first, doctags=True)["warnings"][0]
    empty = f"{OPENING}\n\n<table><tr><td></td></tr></table>"
    assert "read as empty" in read(scan(bill()), empty)["warnings"][0]


def test_a_page_that_loops_is_tried_again(read):
    loop = ("The The The", "repetition")
    reply = read(scan(prose()), loop, loop, WHOLE, details=True)
    assert (reply["generated_text"], reply["finish_reason"], "warnings" in reply) == (WHOLE, "stop", False)
    assert [job.sampling.temperature for job in read.jobs] == [0, 0.3, 0.8]
    assert reply["usage"]["completion_tokens"] == 3
    reply = read(scan(prose()), loop, loop, loop, details=True)
    assert (reply["finish_reason"], reply["warnings"]) == ("repetition", ["repetition"])


def test_columns_keep_their_order(read):
    left, right = (
        ["alpha beta gamma delta one two", "epsilon zeta eta theta of it"],
        ["iota kappa mu nu xi pi", "rho sigma tau phi chi psi"],
    )
    file = pdf(
        b"".join(
            at(x, y, text)
            for x, column in ((40, left), (220, right))
            for y, text in zip((100, 200), column, strict=True)
        ),
        size=SIZE,
    )
    for skipped in range(4):
        answer = "\n\n".join(text for number, text in enumerate(left + right) if number != skipped)
        assert read(file, answer)["generated_text"] == "\n\n".join(left + right)
