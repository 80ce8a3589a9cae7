"""A table is taken as it is: in any format, with its own columns."""

import csv
import io
import random
import zipfile
from datetime import datetime
from pathlib import Path

import pytest

from mmhandlers.cli.batch.columns import COLUMN_OPTIONS, CONTENT_FIELDS
from mmhandlers.cli.batch.source import LATER_OPTIONS
from mmhandlers.tasks.registry import BUILT_IN
from tests.cli.commands import command
from tests.cli.test_batch import results
from tests.inputs import b64, picture, saved

CATALOGUE = [
    ["SKU", "Title", "Description", "Photo", "Dimensions", "Price (€)"],
    ["007", "Café chair", 'Oak; 17" seat,\nnatural', "a.png", "12", "49.5"],
    ["8", "=1+1 {Price}", "", "", "40", "3"],
]
MAPPED = ("--id", "SKU", "--text", "{Title}. {Description}", "--image", "photo", "--keep", "Price (€)")
TEXTS = ['Café chair. Oak; 17" seat,\nnatural', "=1+1 {Price}."]


def as_csv(rows, separator=",", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def workbook(*sheets, change=lambda sheet: None):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet(f"S{len(book.worksheets) + 1}")
        for row in rows:
            sheet.append([None if cell == "" else cell for cell in row])
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    change(sheet)
    book.save("in.xlsx")
    return "in.xlsx"


def parquet(columns):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table(columns), "in.parquet")
    return "in.parquet"


def written(content, name="in.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def sent(model):
    return [{name: item[name] for name in item if name != "details"} for item in model.items]


def test_one_catalogue_gives_the_same_vectors_in_every_format(tables, tiny, handler, tmp_path, monkeypatch):
    embed = handler("qwen3_vl_embedding")
    monkeypatch.setattr("mmhandlers.EndpointHandler", lambda *_, **__: embed)
    monkeypatch.chdir(tmp_path)
    picture().save("a.png")
    typed = {name: [row[at] or None for row in CATALOGUE[1:]] for at, name in enumerate(CATALOGUE[0])}
    forms = [
        (workbook([["Spring"], [], *CATALOGUE, ["", "Total", "", "", "", 52.5]]),),
        (written(as_csv(CATALOGUE).encode("utf-8-sig")),),
        (
            written(("sep=;\r\n" + as_csv(CATALOGUE, ";")).encode("cp1252"), "ansi.csv"),
            "--encoding",
            "cp1252",
        ),
        (written(as_csv(CATALOGUE, "\t").encode("utf-16"), "in.txt"),),
        (parquet(typed | {"Dimensions": [12, 40], "Price (€)": [49.5, 3.0]}),),
    ]
    expected = embed([{"text": TEXTS[0], "image": picture()}, {"text": TEXTS[1]}])
    digests = set()
    for number, form in enumerate(forms):
        assert command("batch", *form, *MAPPED, "--out", f"{number}.jsonl")[0] == 0
        rows = results(Path(f"{number}.jsonl"))
        assert [(row["id"], row["Price (€)"]) for row in rows] == [("007", "49.5"), ("8", "3")]
        assert [row["embedding"] for row in rows] == [
            pytest.approx(each["embedding"], abs=1e-5) for each in expected
        ]
        digests.add(tuple(row["digest"] + row["content_hash"] for row in rows))
    assert len(digests) == 1


@pytest.mark.parametrize("seed", range(30))
def test_any_way_of_saving_a_table_reads_back(model, seed):
    chance = random.Random(seed)
    words = ["a", "é", "007", ",", ";", "\t", "|", '"', "\n", " ", "{x}", "=A1", "text", "sep=;"]
    cells = [f"x{''.join(chance.choices(words, k=4))}y" for _ in range(9)]
    header = ["Code", chance.choice(["Long name", "Long\nname", " LONG NAME "]), "Note, if any"]
    rows = [[str(at), cells[at], cells[at + 4]] for at in range(4)]
    above = chance.choice([[], [["Spring, 2026"]], [["Spring", "", ""], ["Made on", "1 May", ""], []]])
    below = chance.choice([[], [[], ["Total", "", "4"]], [["", "", "4"]]])
    separator, encoding = chance.choice(",;\t|"), chance.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    quoting, ending = chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), chance.choice(["\n", "\r\n"])
    text = as_csv([*above, header, *rows, *below], separator, quoting=quoting, lineterminator=ending)
    name = written((chance.choice(["", f"sep={separator}{ending}"]) + text).encode(encoding))
    flags = ("--encoding", encoding) * (encoding == "cp1252" or chance.random() < 0.3)
    assert model.batch(name, "--id", "code", "--text", "Long name", "--concurrency", "1", *flags)[0] == 0
    assert sent(model) == [{"text": text} for text in cells[:4]]


@pytest.mark.parametrize(
    ("content", "flags", "said"),
    [
        (
            "text\né".encode("cp1252"),
            (),
            "or as .xlsx, or name its encoding: Excel on Western Windows writes --encoding",
        ),
        (b"text\n\x81", ("--encoding", "cp1252"), "is not cp1252 text"),
        ("Name,Kind\nboot,image\nhat,text", (), "it seems to hold 'Name', 'Kind'"),
        ("Spring\nSKU;Title\n1;a", ("--text", "{Titel}"), "line 2: no column is called 'Titel'"),
        ("SKU,Title,title\n1,a,b", ("--text", "Title"), "'title' is named twice"),
        ("SKU,Title\n1,a\n,b", ("--id", "SKU", "--text", "Title"), "line 3: give every row an id"),
        ("SKU,Title\n1,", ("--text", "Title"), "all of it was skipped"),
        ("text\na", ("--sheet", "S1"), "--sheet is for a workbook"),
        ("text\na", ("--include", "*.pdf"), "--include is for a folder"),
    ],
)
def test_what_is_ambiguous_names_its_way_out(model, content, flags, said):
    status, printed = model.batch(written(content), *flags)
    assert (status, model.loads, Path("out.jsonl").exists()) == (1, 0, False) and said in printed


def test_an_unmapped_table_is_shown_before_the_work(tiny, tmp_path, monkeypatch, handler):
    monkeypatch.setattr("mmhandlers.EndpointHandler", lambda *_, **__: handler("clip"))
    monkeypatch.chdir(tmp_path)
    table = "SKU,Text,Title,Front,Dimensions,Language,Per page\n1,Hat,A hat,a.jpg,12,en,20\n,,,,12,,"
    status, printed = command("batch", written(table), "--out", "out.jsonl")
    assert status == 0 and [row["dimension"] for row in results(Path("out.jsonl"))] == [12]
    for said in (
        'is sent as {"text": "Hat", "dimensions": "12"}',
        "'Dimensions' acts as the option 'dimensions' of vl-embedding",
        "'SKU' is ignored. --id SKU",
        "'Title' is ignored. --text '{Title}'",
        "'Front' is ignored. --image Front",
        "'Language' is ignored",
        "'Per page' is ignored",
        "Skipped 1 (nothing to send): in.csv, line 3",
    ):
        assert said in printed


def test_unmapped_a_row_whose_content_is_an_option_is_still_sent(model):
    assert model.batch(written("id,text,seed\na,,1\nb,,2\nTotal,,3"), "-o", "prompt=Sing")[0] == 0
    assert sent(model) == [{"prompt": "Sing", "seed": seed} for seed in "12"]


def test_every_option_either_was_a_column_or_never_is():
    later = {name for names in LATER_OPTIONS.values() for name in names}
    for task in BUILT_IN.values():
        for name in task.options.names() - later - CONTENT_FIELDS - {"details"}:
            assert task.name in COLUMN_OPTIONS[name] or COLUMN_OPTIONS[name] == "every task"


def test_once_a_column_is_named_no_other_is_an_option(model):
    table = written("SKU,text,Instruction,inputs,error\n1,Jumper,Hand wash,x,none")
    assert model.batch(table, "--id", "sku", "--keep", "error", "--keep", "text")[0] == 0
    assert sent(model) == [{"text": "Jumper"}]
    (row,) = results(Path("out.jsonl"))
    assert (row["text"], row["kept_error"], "error" in row) == ("Jumper", "none", False)


def test_json_lines_are_mapped_too(model):
    picture().save("a.png")
    table = written('{"n": 7, "Tags": ["red", 2], "A": "a.png", "B": ["a.png"], "seed": 1}', "in.jsonl")
    model.batch(table, "--id", "n", "--text", "{{{tags}}}", "--image", "A", "--image", "B", "--keep", "seed")
    assert sent(model) == [{"image": [b64(picture())] * 2, "text": "{red, 2}"}]
    assert "no column is called 'C'" in model.batch(table, "--text", "tags", "--image", "C", out="b.jsonl")[1]


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (7, "000", "007"),
        (1234567, '"SKU-"00\\-00', "SKU-12345-67"),
        (4006381333931, "General", "4006381333931"),
        (12.5, "#,##0.00", "12.50"),
        (0.1 + 0.2, "General", "0.3"),
        (0.07, "0%", "7%"),
        (80, "0\\%", "80%"),
        (12.5, '0.0"%"', "12.5%"),
        (0.07, "0.0%_);[Red](0.0%)", "7.0%"),
        (7, "[$-409]000_)", "007"),
        (datetime(2026, 3, 1), "d/m/yy", "2026-03-01"),
        (False, "General", "FALSE"),
        ("a_x000D_\nb", "@", "a\nb"),
    ],
)
def test_a_cell_reads_as_it_is_shown(tables, model, value, form, shown):
    def formatted(sheet):
        sheet["A2"].number_format = sheet["B2"].number_format = form

    assert model.batch(workbook([["text", "price"], [value]], change=formatted))[0] == 0
    assert sent(model) == [{"text": shown}]


def edit_sheet(old, new):
    with zipfile.ZipFile("in.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile("in.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new) if "sheet1" in name else part)


def test_a_formula_gives_its_saved_value_and_is_never_evaluated(tables, model):
    name = workbook([["Title", "Sum"], ["a"], ["b", 1]], change=lambda sheet: sheet.cell(2, 2, "=1+1"))
    assert model.batch(name, "--text", "Title")[0] == 0
    assert (
        "row 2: the formula under 'sum' was saved without" in model.batch(name, "--text", "Sum", out="b")[1]
    )
    edit_sheet(b"<f>1+1</f><v></v>", b"<f>1+1</f><v>5</v>")
    edit_sheet(b'ref="A1:B3"', b'ref="A1:A1"')
    assert model.batch(name, "--text", "Sum", out="b")[0] == 0 and sent(model) == [
        {"text": "5"},
        {"text": "1"},
    ]


def test_a_closing_sum_needs_no_value(tables, model):
    name = workbook([["Title", "Sum"], ["a", 1]], change=lambda sheet: sheet.cell(3, 2, "=SUM(B2)"))
    status, printed = model.batch(name, "--text", "Title", "--keep", "Sum")
    assert status == 0 and "Skipped 1 (nothing to send): in.xlsx, row 3" in printed


def test_the_sheet_is_the_only_one_that_fits_or_the_one_named(tables, model):
    assert model.batch(workbook([["Read me"]], [["text"], ["a"]]))[0] == 0
    name = workbook([["text"], ["a"]], [["text"], ["b"]])
    assert "--sheet one of ['S1', 'S2']" in model.batch(name, out="b")[1]
    assert model.batch(name, "--sheet", "s2", out="b")[0] == 0 and sent(model) == [{"text": "b"}]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (b"<sheetData>", b"<sheetData>" + b"<row/>" * 4_000_000, "once unpacked, takes 24 MB"),
        (b"<worksheet", b'<!DOCTYPE a [<!ENTITY b "c">]><worksheet', "is damaged"),
    ],
    ids=["size", "entities"],
)
def test_a_workbook_that_would_swell_is_refused(tables, model, old, new, said):
    workbook([["text"], ["a"]])
    edit_sheet(old, new)
    assert said in model.batch("in.xlsx")[1]


def test_parquet_cells_of_every_type(tables, model):
    import pyarrow as pa

    image = [{"bytes": saved(picture()), "path": "gone.png"}]
    name = parquet(
        {"id": [7.0], "P": image, "W": pa.array([12.3], pa.float32()), "N": [float("nan")], "T": [["a", "b"]]}
    )
    assert model.batch(name, "--image", "P", "--text", "{W}|{N}|{T}")[0] == 0
    assert sent(model) == [{"image": b64(picture()), "text": "12.3||a, b"}]
    assert results(Path("out.jsonl"))[0]["id"] == "7"


@pytest.mark.parametrize(("saved_as", "named"), [("utf-8", "cp1252"), ("iso2022_jp", "iso2022_jp")])
def test_a_table_saved_again_as_utf8_is_not_garbled_by_its_old_flag(model, saved_as, named):
    model.batch(written("text\n椅子".encode(saved_as)), "--encoding", named)
    assert sent(model) == [{"text": "椅子"}]


def test_a_cell_merged_over_rows_counts_for_each(tables, model):
    def merge(sheet):
        for cells in ("A1:A2", "B1:B2", "B3:B4", "A5:A6", "B5:B6"):
            sheet.merge_cells(cells)

    rows = [["Size", "Title"], [], ["S", "Coat"], ["M"], ["L", "Hat"], [], ["XL"]]
    assert model.batch(workbook(rows, change=merge), "--text", "{Title} {Size}")[0] == 0
    assert [item["text"] for item in model.items] == ["Coat S", "Coat M", "Hat L", "XL"]


def test_a_spreadsheets_error_is_kept_but_never_sent(tables, model):
    name = workbook([["Title", "Note"], ["Hat", "#N/A"]])
    assert (
        "row 2: the cell under 'note' holds the error #N/A" in model.batch(name, "--text", "{Title}{Note}")[1]
    )
    assert model.batch(name, "--text", "Title", "--keep", "Note")[0] == 0
    assert results(Path("out.jsonl"))[0]["Note"] == "#N/A"


def test_a_label_above_the_header_is_not_taken_for_it(model):
    table = written("Title,Spring catalogue,\nAuthor,Ann,\n,,\nSKU,Title,Price\n1,Hat,9")
    assert model.batch(table, "--text", "Title")[0] == 0 and sent(model) == [{"text": "Hat"}]


def test_a_tsv_file_of_one_column_may_hold_commas(model):
    assert model.batch(written("text\nred, blue", "in.tsv"))[0] == 0 and sent(model) == [
        {"text": "red, blue"}
    ]
