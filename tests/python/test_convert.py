"""tools/convert.py, and the command that the trainer prints for it."""

import datetime
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROOT = Path(__file__).parents[2]
TRAIN = Path(os.environ.get("HEED_TRAIN", ROOT / "build/bin/train"))
TEXTS = ['One "line"\nand another', "字 👍 \u2028", ""] * 500


def run(folder, *words):
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)


def convert(folder, *words):
    return run(folder, sys.executable, ROOT / "tools/convert.py", *words)


def texts_in(path):
    return [json.loads(line)["text"] for line in pa.input_stream(path).read().split(b"\n")[:-1]]


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]
)
def test_the_texts_survive(tmp_path, kind):
    table = pa.table({"id": range(len(TEXTS) + 1), "text": pa.array([None, *TEXTS]).cast(kind)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=400)
    done = convert(tmp_path, "a.parquet", "out")
    assert "1500 texts, and 1 rows without one" in done.stderr
    assert texts_in(tmp_path / "out/a.jsonl") == TEXTS


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_beside_parquet_of_the_same_name(tmp_path, writer):
    table = pa.table({"text": TEXTS})
    with writer(tmp_path / "a.arrow", table.schema) as out:
        out.write_table(table, max_chunksize=400)
    pq.write_table(table.slice(0, 2), tmp_path / "a.parquet")
    assert convert(tmp_path, "a.*", "out", "--zstd").returncode == 0
    assert texts_in(tmp_path / "out/a.jsonl.zst") == TEXTS
    assert texts_in(tmp_path / "out/a.parquet.jsonl.zst") == TEXTS[:2]


def test_a_refusal_leaves_nothing_behind(tmp_path):
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"text": TEXTS, "id": range(len(TEXTS))}), tmp_path / "in/a.parquet")
    (tmp_path / "in/b.parquet").write_bytes((tmp_path / "in/a.parquet").read_bytes()[:-20])
    (tmp_path / "in/README.md").write_text("About")
    for words, cause in [
        (["in", "out"], "b.parquet"),
        (["in", "out", "--field", "body"], "has text, id"),
        (["in", "out", "--field", "id"], "int64"),
        (["in/a.parquet", "in"], "not an empty folder"),
        (["in/README.md", "out"], "no Parquet"),
        (["missing", "out"], "does not exist"),
    ]:
        done = convert(tmp_path, *words)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
        assert os.listdir(tmp_path) == ["in"]


@pytest.mark.skipif(not TRAIN.exists(), reason="the trainer is not built")
@pytest.mark.parametrize("path", ["my set", "my set/data/*.parquet", "my set/data/train-0.parquet"])
def test_the_printed_command_gives_what_the_trainer_reads(tmp_path, path):
    (tmp_path / "my set/data").mkdir(parents=True)
    (tmp_path / "my set/README.md").write_text("About this set. " * 1000)
    pq.write_table(pa.table({"body": TEXTS}), tmp_path / "my set/data/train-0.parquet")
    (tmp_path / "a.yaml").write_text(f"data: {{path: '{path}', field: body}}\nrun: {{device: cpu}}")
    refused = run(tmp_path, TRAIN, "check", "a.yaml")
    assert refused.returncode == 2
    done = run(tmp_path, sys.executable, *shlex.split(refused.stderr.splitlines()[-1]), "--zstd")
    checked = run(tmp_path, TRAIN, "check", "a.yaml", f"path={done.stdout.strip()}")
    assert json.loads(checked.stdout)["data"]["tokens"] == sum(len(text.encode()) + 1 for text in TEXTS)


DAYS = [datetime.datetime(2024, 1, 1) + datetime.timedelta(day) for day in range(60)]
SALES = {
    "=shop": ["a,b"] * 60,
    "date": DAYS,
    "sales": [None, *(-0.5 * day for day in range(59))],
    "open": [day % 2 == 0 for day in range(60)],
}


def write_sales(path):
    if path.suffix == ".parquet":
        table = {**SALES, "date": pa.array(DAYS, pa.timestamp("ns")), "__index_level_0__": range(60)}
        return pq.write_table(pa.table(table), path, row_group_size=25)
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [list(SALES), *zip(*SALES.values(), strict=True)]:
        book.active.append(row)
    book.active["A1"].data_type = "s"
    book.create_sheet("empty")
    return book.save(path)


@pytest.mark.parametrize("name", ["my sales.parquet", "my sales.xlsx"])
def test_a_table_becomes_what_the_forecaster_reads(tmp_path, name):
    write_sales(tmp_path / name)
    assert convert(tmp_path, "--csv", name, "out").returncode == 0
    lines = (tmp_path / "out/my sales.csv").read_text().splitlines()
    assert (len(lines), lines[0]) == (61, "'=shop,date,sales,open")
    assert (lines[1], lines[3]) == ('"a,b",2024-01-01 00:00:00,,True', '"a,b",2024-01-03 00:00:00,-0.5,True')
    if not TRAIN.exists():
        pytest.skip("the trainer is not built")
    (tmp_path / "a.yaml").write_text(
        f"task: forecast\ndata: {{path: {name}, id: =shop}}\nrun: {{device: cpu}}"
    )
    refused = run(tmp_path, TRAIN, "check", "a.yaml")
    assert refused.returncode == 2
    done = run(tmp_path, sys.executable, *shlex.split(refused.stderr.splitlines()[-1]))
    data = json.loads(run(tmp_path, TRAIN, "check", "a.yaml", f"path={done.stdout.strip()}").stdout)["data"]
    assert (data["rows"], data["columns"], data["missing"]) == (60, ["sales", "open"], 1)


def test_each_sheet_gets_a_file_and_a_damaged_workbook_none(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["x", "y"])
    book.active.append([1])
    book.create_sheet("north").append([2])
    book.save(tmp_path / "a.xlsx")
    assert convert(tmp_path, "a.xlsx", "out").returncode == 0
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert files == {"a-Sheet.csv": "x,y\n1,\n", "a-north.csv": "2\n"}
    (tmp_path / "b.xlsx").write_bytes((tmp_path / "a.xlsx").read_bytes()[:-50])
    done = convert(tmp_path, "b.xlsx", "none")
    assert (done.returncode, "damaged" in done.stderr, (tmp_path / "none").exists()) == (2, True, False)
