import gzip
import io
import json
import random
import sys
import tracemalloc
from datetime import date
from decimal import Decimal

import pytest

from jaxmind.jobs.batch import read_csv, read_json
from jaxmind.jobs.batch.detect_format import choose_format
from jaxmind.jobs.batch.index import Index
from jaxmind.jobs.batch.input_file import InputFile, InputFiles
from jaxmind.jobs.batch.journal import Journal, as_line
from jaxmind.jobs.batch.rows import MAX_ROW_SIZE
from jaxmind.jobs.batch.write_parquet import write_parquet
from jaxmind.protocol.columns import Columns
from jaxmind.protocol.job_parser import JobParser

ROWS = [{"id": "007", "prompt": 'Café, "noir"\u2028\x85?'}, {"id": "1e3", "prompt": " a;b\nc "}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=1)


def table(delimiter=",", end="\n"):
    lines = [("id", "prompt"), ("007", '"Café, ""noir""\u2028\x85?"'), ("1e3", '" a;b\nc "')]
    return "".join(delimiter.join(cells) + end for cells in lines)


@pytest.fixture
def save(tmp_path):
    def save(name, content, **options):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
        return InputFile(tmp_path / name, **options)

    return save


def index_of(file):
    source = InputFiles((file,))
    return Index(source, choose_format(source, JobParser(Columns(file.prompt_column)), {}, "m"))


def tasks(file):
    index = index_of(file)
    return list(index.tasks(bytearray([1] * (len(index) + 1))))


CLEAN = {
    "plain.jsonl": LINES,
    "bom-crlf-blank.jsonl": "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "joined.jsonl": "\ufeff" + LINES.replace("\n", "\n\ufeff"),
    "unended.JSONL.gz": LINES.rstrip(),
    "lines.json": LINES,
    "was.csv.jsonl": LINES,
    "part-0001": LINES,
    "array.json": ARRAY,
    "array.jsonl": json.dumps(ROWS),
    "array-of-lines.json": "[" + LINES.replace("\n", "\n,", 1) + "]\n",
    "array.json.gz": "\ufeff" + ARRAY,
    "plain.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(";", "\r\n") + ";\r\n",
    "titled.csv.gz": "Prompts, second draft\n,\n" + table(),
    "padded.csv": table(", "),
    "spare-column.csv": table(end=",\n"),
    "joined.csv": table().replace("1e3", "\ufeffid,prompt\n1e3"),
    "tabs.tsv": table("\t"),
    "tabs.txt": "My prompts\n" + table("\t"),
    "commas.txt": table(),
    "lines.txt": LINES,
    "array.txt": ARRAY,
}


@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them_give_the_same_rows(save, name):
    assert [(row.cells, row.error) for row in save(name, CLEAN[name]).rows()] == [
        (cells, None) for cells in ROWS
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["plain.jsonl", "array.json", "plain.csv"])
def test_utf_16_is_recognised_and_can_be_given(save, name, encoding):
    data = CLEAN[name].encode(encoding)
    assert [task.row.cells for task in tasks(save(name, data))] == ROWS
    assert [task.row.cells for task in tasks(save(name, data, encoding=encoding))] == ROWS


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.jsonl", b'{"prompt": "cut', "not valid JSON: Unterminated string"),
        ("a.jsonl", b'"text"', "use an object"),
        ("a.jsonl", b'{"prompt": "\xc3\xa9t\xe9"}', "--encoding"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        ("a.jsonl", b"[" * 5000, "not valid JSON"),
        ("a.jsonl", b'{"prompt": "a", "id": [1]}', "the id [1] is invalid"),
        ("a.csv", b"b,one, two", "header has 2 cells, and the row 3"),
        ("a.csv", b"b", "header has 2 cells, and the row 1"),
        ("a.csv", b'b,"Hi" he said', "quote is out of place"),
        ("a.csv", b"b,\xc3\xa9t\xe9", "--encoding"),
        ("a.csv", b"a,again", "duplicate id: 'a' is also the id of row 1, on line 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_spoils_itself_alone(save, name, bad, cause):
    around = (
        b"id,prompt\na,x\n%s\nc,z" if name == "a.csv" else b'\n{"prompt":"x"}\n%s\n{"prompt":"z"}'
    )
    first, second, third = (task.row for task in tasks(save(name, around % bad)))
    assert (first.error, third.error, third.cells["prompt"]) == (None, None, "z")
    assert second.line == 3 and cause in second.error


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "\n", "holds no rows"),
        ("a.json", "[]", "holds no rows"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"question": "a"}', r"has \['question'\].*--prompt-column"),
        ("a.csv", "question\na", "starts with 'question'.*--prompt-column"),
        ("a.dat", "id,prompt\n1,a", "read as JSON"),
        ("a.csv", "prompt,x,x\na,1,2", "2 columns are named 'x'"),
        ("a.csv", "prompt,x, x\na,1,2", "2 columns are named 'x'"),
        ("a.csv", 'prompt,"x"y\na,1', "line 1: a quote is out of place"),
        ("a.csv", 'Title\nid,"prompt\n1,a', "line 2: a quote is out of place"),
        ("a.csv", 'prompt\na\n"open\nb\nc\n', "line 3: a quote is out of place"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": b}]', "line 2: .* not valid JSON"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2: .* the end of the file"),
        ("a.json", '[{"prompt": "a"}\n]\n[{"prompt": "b"}]', "line 3: there is more"),
        ("a.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "on line 1, .* use an object"),
    ],
)
def test_a_file_whose_rows_cannot_be_told_apart_is_refused(save, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        tasks(save(name, content))


@pytest.mark.parametrize("first", ['[{"role": "user", "content": "Hi"}]', '["a"] ', "[]"])
def test_lines_that_open_with_an_array_have_one_bad_row(save, first):
    bad, *good = (task.row for task in tasks(save("a.jsonl", f"\n{first}\r\n\n{LINES}")))
    assert bad.line == 2 and "use an object" in bad.error
    assert [row.cells for row in good] == ROWS


@pytest.mark.parametrize(
    "bad",
    ["9" * 5000, '{"a": "}\\"]", "b": -%s}' % ("9" * 5000), "[" * 20_000 + "]" * 20_000],
    ids=["number", "object", "nesting"],
)
def test_json_past_pythons_limits_spoils_one_row_of_an_array(save, bad):
    rows = save("a.json", f'[{{"prompt": "a"}},\n{bad},\n{{"prompt": "c"}}]').rows()
    assert [(row.line, row.cells, bool(row.error)) for row in rows] == [
        (1, {"prompt": "a"}, False),
        (2, {}, True),
        (3, {"prompt": "c"}, False),
    ]


def test_a_row_may_be_too_deep_to_quote_though_not_to_read(save):
    depths = range(sys.getrecursionlimit() - 200, sys.getrecursionlimit())
    content = ",".join(["{}", *("[" * depth + "]" * depth for depth in depths)])
    _, *rows = save("a.json", f"[{content}]").rows()
    assert len(rows) == len(depths) and all(row.error for row in rows)


def test_a_text_file_may_open_with_a_million_spaces(save):
    """A pattern that backtracks over them takes an hour."""
    prompt = " " * 1_000_000 + "a"
    assert [row.cells for row in save("a.txt", prompt).rows()] == [{"prompt": prompt}]


def test_no_column_takes_the_place_of_another(save):
    [row] = save("a.csv", "prompt,,column_2\na,b,c").rows()
    assert row.cells == {"prompt": "a", "input_column_2": "b", "column_2": "c"}


def test_a_cut_gzip_is_refused(save):
    source = save("a.jsonl.gz", LINES)
    source.path.write_bytes(source.path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole gzip file"):
        tasks(source)


def test_ids_default_to_row_numbers_that_no_row_has_claimed(save):
    lines = ['{"prompt":"a"}', "", '{"prompt":"a"}', '{"Prompt":"a","ID":2}', "?", '{"id":"2"}']
    found = tasks(save("a.jsonl", "\n".join(lines)))
    assert [task.id for task in found] == [1, None, 2, 4, "2"]
    assert [bool(task.row.error) for task in found] == [False, True, False, True, True]
    assert "its number is the id of row 3, on line 4" in found[1].row.error


def test_an_input_that_changes_under_the_job_stops_it(save):
    source = save("a.jsonl", LINES)
    pending = index_of(source).tasks(bytearray([1] * 3))
    save("a.jsonl", LINES * 2)
    with pytest.raises(ValueError, match="was changed"):
        next(pending)


@pytest.fixture
def small_limit(monkeypatch):
    for reader in (read_csv, read_json):
        monkeypatch.setattr(reader, "MAX_ROW_SIZE", 100)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("a.jsonl.gz", '{"prompt": "a"}\n{"prompt": "%s"}\n{"prompt": "c"}\n'),
        ("a.json.gz", '[{"prompt": "a"},\n{"prompt": "%s"}]'),
        ("a.csv.gz", 'prompt\n"%s"\nc\n'),
    ],
)
def test_a_huge_row_is_refused_without_being_held(save, small_limit, name, shape):
    source = save(name, shape % ("x" * 2_000_000))
    tracemalloc.start()
    try:
        outcome = [(row.line, row.error) for row in source.rows()]
    except ValueError as error:
        assert "line 2: the row is over the limit" in str(error) and "jsonl" not in name
    else:
        assert outcome == [
            (1, None),
            (2, "the row is over the limit of 4,000,000 characters"),
            (3, None),
        ]
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 500_000


def test_the_limit_counts_every_line_of_a_csv_row(save, small_limit):
    assert len(tasks(save("a.csv", "prompt\r\n" + f"{'x' * 100}\r\n" * 3))) == 3
    with pytest.raises(ValueError, match="line 2: the row is over the limit"):
        tasks(save("a.csv", 'prompt\n"' + "x\n" * 60 + '"'))


def test_an_array_is_read_through_a_window_smaller_than_itself(save, small_limit):
    rows = [{"prompt": "]," * (size % 30), "size": size} for size in range(200)]
    found = list(save("a.json", json.dumps(rows, indent=1)).rows())
    assert [(row.line, row.cells) for row in found] == [(2 + 4 * i, r) for i, r in enumerate(rows)]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz"])
def test_parquet_keeps_its_types_and_the_limit(save, tmp_path, name):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    own = {"day": date(2024, 2, 1), "price": Decimal("1.10"), "raw": b"\xff", "gap": float("nan")}
    rows = [{"q": text, **own} for text in ("a", "x" * (MAX_ROW_SIZE + 1), "c")]

    def saved(rows):
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "draft")
        return save(name, (tmp_path / "draft").read_bytes(), prompt_column="q")

    first, second, third = (task.row for task in tasks(saved(rows)))
    written = {"q": "a", "day": "2024-02-01", "price": "1.10", "raw": "/w==", "gap": None}
    assert json.loads(as_line(first.cells)) == written
    assert (second.line, third.cells["q"]) == (2, "c") and "over the limit" in second.error
    with pytest.raises(ValueError, match="row group 0 are on average over the limit"):
        tasks(saved(rows[1:2]))
    with pytest.raises(ValueError, match="cannot be read as Parquet"):
        tasks(save(name, LINES))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Prompt,second draft,\nid,prompt,topic\n1,a,b\n", "line 2 looks like the header"),
        ("a.csv", "Prompt\nid;prompt\n1;a\n", "line 2 looks like the header"),
        ("a.tsv", 'id\tprompt\n1\t"To be\n2\tb\n3\t12"\n', "line 2: a quote joins lines"),
    ],
)
def test_a_table_that_could_be_read_two_ways_is_refused(save, name, content, message):
    with pytest.raises(ValueError, match=message):
        tasks(save(name, content))


def test_awkward_rows_keep_their_places(save):
    code = "def f():\n\treturn"
    assert tasks(save("a.tsv", f'id\tprompt\n1\t"{code}"\n'))[0].row.cells["prompt"] == code
    rows = tasks(save("a.csv", 'prompt\nfirst\n""\n\nthird\n'))
    assert [(t.id, t.row.cells["prompt"]) for t in rows] == [(1, "first"), (2, ""), (3, "third")]
    rows = tasks(save("a.json", "\ufeff" + ARRAY, encoding="UTF8"))
    assert [task.row.cells for task in rows] == ROWS
    [task] = tasks(save("a.jsonl", '{"id": 1e999, "prompt": "a"}'))
    assert task.id == 1 and "invalid" in task.row.error


@pytest.mark.integration
def test_parquet_from_a_database(tmp_path):
    import pyarrow.parquet

    days = pyarrow.array([0, 2**31 - 1, 1], pyarrow.date32())
    columns = {"id": [*map(Decimal, "789")], "prompt": [*"abc"], "day": days}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    rows = tasks(InputFile(tmp_path / "a.parquet"))
    assert [(t.id, bool(t.row.error)) for t in rows] == [("7", False), (2, True), ("9", False)]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx"])
def test_a_damaged_file_is_read_or_refused_by_name(save, name):
    import openpyxl
    import pyarrow.parquet

    whole, rng, refused = io.BytesIO(), random.Random(0), 0
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), whole)
    else:
        book = openpyxl.Workbook()
        book.active.append(["prompt"])
        book.save(whole)
    for _ in range(60):
        data = bytearray(whole.getvalue())
        data[-rng.randrange(1, 600)] ^= 0x55  # Both formats end with their table of contents.
        try:
            list(save(name, bytes(data)).rows())
        except ValueError as error:
            refused += 1
            assert name in str(error)
    assert refused


@pytest.mark.integration
def test_names_that_parquet_cannot_hold_stay_apart():
    import pyarrow.parquet

    file = io.BytesIO()
    write_parquet(lambda: iter([as_line({"\ud800": 1, "\\ud800": 2})]), file)
    assert pyarrow.parquet.read_table(file).to_pylist() == [{"input_\\ud800": 1, "\\ud800": 2}]


def test_an_output_that_is_replaced_meanwhile_stops_the_job(tmp_path):
    journal = Journal(tmp_path / "out.jsonl")
    (tmp_path / "saved").touch()
    (tmp_path / "saved").replace(journal.path)
    journal.append(b"{}\n")
    with pytest.raises(OSError, match="replaced while the job ran"):
        journal.close()
