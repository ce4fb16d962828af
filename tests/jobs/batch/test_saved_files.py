"""Inputs as spreadsheets and editors save them, and as folders and patterns name them."""

import gzip
import io
from datetime import datetime
from itertools import islice
from pathlib import Path

import openpyxl
import pytest

from jaxmind.jobs.batch.detect_format import choose_format
from jaxmind.jobs.batch.find_inputs import find_inputs
from jaxmind.jobs.batch.index import Index
from jaxmind.jobs.batch.input_file import InputFile
from jaxmind.jobs.batch.spec import ReadOptions
from jaxmind.protocol.job_parser import ChatDefaults

WESTERN = [
    "café",
    "It\u2019s “fine” \u2013 really…",
    "Größe über 5 €?",
    "Não há ação, coração",
    "Hyvää päivää, mitä kuuluu",
    "« Un café\xa0» à Noël, s'il vous plaît",
    "naïve résumé",
    "20 °C",
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(ReadOptions(**options).open((tmp_path / name,)).rows())

    return read


@pytest.mark.parametrize("text", WESTERN)
def test_cp1252_is_read_with_a_warning_that_shows_the_text(read, caplog, text):
    rows = read("a.csv", f"id;prompt\r\n1;plain\r\n2;{text}\r\n".encode("cp1252"))
    assert [row.cells["prompt"] for row in rows] == ["plain", text]
    assert "as cp1252" in caplog.text
    assert next(word for word in text.split(" ") if not word.isascii()) in caplog.text


def test_a_pair_that_is_utf8_by_chance_does_not_hide_cp1252(read):
    lines = ["„Spaß“ ist gut", "Größe über Müller"]
    assert [
        row.cells["prompt"] for row in read("a.txt", "\n".join(lines).encode("cp1252"))
    ] == lines


def test_the_first_accent_may_come_late(read):
    for encoding in ("cp1252", "utf-8"):
        # A long line is judged in pieces, and this accent is at the end of one.
        text = "a\n" * 5000 + "b" * (2**15 - 1) + "é café"
        assert (
            read("a.txt.gz", gzip.compress(text.encode(encoding)))[-1]
            .cells["prompt"]
            .endswith("bé café")
        )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела?", "cp1251"),
        ("Καλημέρα", "cp1253"),
        ("こんにちは世界", "shift_jis"),
        ("你好世界", "gbk"),
        ("안녕하세요", "cp949"),
    ],
)
def test_another_script_is_never_taken_for_cp1252(read, text, encoding):
    content = f"id;prompt\n1;plain\n2;{text}\n".encode(encoding)
    good, bad = read("a.csv", content)
    assert good.error is None and "--encoding" in bad.error
    assert bad.columns()["id"] == "2" and "\ufffd" in bad.columns()["prompt"]
    assert read("a.csv", content, encoding=encoding)[1].cells["prompt"] == text


def test_utf8_that_is_joined_to_cp1252_keeps_its_text(read):
    rows = read("a.txt", "café\n".encode("cp1252") * 3 + "Größe\n".encode())
    assert [bool(row.error) for row in rows] == [True, True, True, False]
    assert rows[3].cells == {"prompt": "Größe"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_each_line_of_a_text_file_is_a_prompt_as_it_stands(read, encoding, end):
    lines = [
        '"Quoted, she said',
        "",
        "  indented é\u2028",
        "Write a poem, prompt, please",
        "[1] {x}",
    ]
    rows = read("a.txt", end.join(lines).encode(encoding))
    assert [(row.line, row.cells) for row in rows] == [
        (number, {"prompt": line}) for number, line in enumerate(lines, 1) if line
    ]


def test_excels_unicode_text_is_a_table(read):
    content = 'id\tQuestion\r\n1\t"Two\nlines, 語"\r\n2\tb\r\n'.encode("utf-16")
    first, _ = read("a.txt", content, prompt_column="question")
    assert first.cells == {"id": "1", "Question": "Two\nlines, 語"}
    for table in ("Key\tQuestion\n1\ta\n", "id,Question\n1,a\n"):
        with pytest.raises(ValueError, match="--prompt-column"):
            read("a.txt", table)
    assert read("a.txt", "a b", prompt_template="Say {words}")[0].cells == {"words": "a b"}


def workbook(change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def test_a_workbook_keeps_its_values(read):
    def pad(book):
        book["Data"]["A4"].number_format = "000"

    data = [
        ["My prompts"],
        [],
        ["id", "Prompt", "day", "score", None],
        [7, "a_x000D_\nb é", datetime(2024, 2, 1), 0.5, "note"],
        [None, " "],
        [8.0, 1999, datetime(2024, 2, 1, 3), True],
    ]
    rows = read("a.XLSX", workbook(pad, Notes=[["Read me"]], Data=data))
    first = {"id": "007", "Prompt": "a\r\nb é", "day": "2024-02-01", "score": 0.5}
    assert [(row.line, row.cells, row.error) for row in rows] == [
        (4, first | {"column_5": "note"}, None),
        (6, {"id": 8, "Prompt": "1999", "day": "2024-02-01T03:00:00", "score": True}, None),
    ]


def test_a_workbook_gains_no_digits_no_rows_and_no_broken_emoji(read):
    header = ["prompt", "size"]
    rows = read("a.xlsx", workbook(Data=[header, ["a", 1e23], header, ["_xD83D__xDE00_", 2]]))
    assert [[*map(str, row.cells.values())] for row in rows] == [["a", "1e+23"], ["😀", "2"]]


def test_a_template_gets_a_workbooks_numbers_and_flags_as_they_are(read):
    content = workbook(Data=[["stars", "urgent"], [5, False]])
    [row] = read("a.xlsx", content, prompt_template="{% if urgent %}!{% endif %}{{ stars + 1 }}")
    assert row.cells == {"stars": 5, "urgent": False}


def test_a_prompt_that_excel_did_not_compute_fails_its_row(read):
    data = [["prompt", "x"], ["=B2&B2", "a"], ["#REF!"], ["fine", "=1+1"]]
    formula, error, fine = read("a.xlsx", workbook(Data=data))
    assert "A2 is a formula with no saved result" in formula.error and "#REF!" in error.error
    assert (fine.error, fine.cells) == (None, {"prompt": "fine", "x": "=1+1"})


def test_the_sheet_is_never_a_guess(read):
    both = workbook(One=[["prompt"], ["a"]], Two=[["prompt"], ["b"]])
    assert read("a.xlsx", both, sheet="Two")[0].cells == {"prompt": "b"}
    for name, content, options, cause in [
        ("a.xlsx", both, {}, "One, Two all have prompts: choose with --sheet"),
        ("a.xlsx", both, {"sheet": "Three"}, "use one of 'One', 'Two'"),
        ("a.xlsx", workbook(One=[["q"], ["a"]]), {}, r"starts with \['q'\].*--prompt-column"),
        ("a.xlsx", both[:-99], {}, "cannot be read as .xlsx"),
        ("a.xlsx", both, {"encoding": "cp1252"}, "leave out --encoding"),
        ("a.csv", "prompt\na", {"sheet": "One"}, "leave out --sheet"),
        ("a.xls", "", {}, "save it as .xlsx"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(name, content, **options)


def test_a_folder_gives_its_data_in_order_and_never_a_jobs_results(tmp_path, monkeypatch):
    data = ["a/part-2.csv.gz", "a/part-10.jsonl", "b.xlsx"]
    others = ["README.txt", "_SUCCESS", ".cache/x.json", "~$b.xlsx", "dataset_info.json", "x.png"]
    results = ["out.jsonl", "out.jsonl.state.json", "out.jsonl.retry"]
    results += ["other.jsonl", "other.jsonl.state.json"]
    for name in (*results, *others, *data):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "starting.jsonl").touch()
    monkeypatch.chdir(tmp_path)

    def found(*names):
        return [*map(str, find_inputs(names, Path("out.jsonl")))]

    assert found(".") == data
    assert found("**/*.jsonl") == [data[1]]
    assert found("b.xlsx", "a/*", "out.jsonl", "out.jsonl.state.json") == [data[2], *data[:2]]
    assert found("oth*") == ["other.jsonl"]
    with pytest.raises(FileNotFoundError, match="matches no file"):
        found("*.parquet")


def test_a_folder_gives_each_file_once_whatever_its_subject(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["a.csv", "license-plates.csv", "readme_summaries.jsonl"]
    for name in (*data, "LICENSE", "LICENSE-MIT.txt"):
        Path(name).write_text("x")
    Path("latest.csv").symlink_to("a.csv")
    for names in (["."], ["*"], ["*.csv", "."], ["a.csv", str(tmp_path)]):
        assert [path.name for path in find_inputs(names, Path("out.jsonl"))] == data


def test_the_work_for_a_file_does_not_grow_with_the_number_of_files(tmp_path, monkeypatch, caplog):
    paths = [tmp_path / f"{number}.txt" for number in range(20)]
    for path in paths:
        path.write_text("a\n" * 32)
    stamped, stamp = [], InputFile.stamp
    monkeypatch.setattr(InputFile, "stamp", lambda file: stamped.append(file) or stamp(file))
    caplog.set_level("INFO", "jaxmind")
    source, parser = ReadOptions().open(tuple(paths)), ReadOptions().parser(ChatDefaults())
    index, every_row = Index(source, choose_format(source, parser, {}, "m")), bytearray([1] * 641)
    assert len([*index.tasks(every_row)]) == 640 and len(stamped) == 3 * len(paths)
    assert caplog.text.count("The first row of") == 1
    paths[1].write_text("b\n")
    with pytest.raises(ValueError, match=r"1\.txt was changed"):
        [*islice(index.tasks(every_row), 33)]
