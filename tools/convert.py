#!/usr/bin/env python3
"""Turns files that heed does not read into ones that it does: texts in Parquet and Arrow into
JSON Lines, chats into labelled segments, and tables in those or in Excel's workbooks into CSV."""

import argparse
import csv
import functools
import glob
import importlib
import json
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

ROWS_AT_ONCE = 1024
WORKBOOKS = (".xlsx", ".xlsm", ".xls")
Record = dict[str, Any]
Reader = Callable[[Path], Iterator[Record | None] | None]  # None for a file that is of another kind


class Refusal(Exception):
    """A wrong argument or file."""


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.split(".")[0]
        sys.exit(
            f"error: this needs {package}; install it with:\n  {sys.executable} -m pip install {package}"
        )


def parquet_batches(path: Path) -> Iterator[Any]:
    yield from library("pyarrow.parquet").ParquetFile(path).iter_batches(ROWS_AT_ONCE)


def arrow_file_batches(path: Path) -> Iterator[Any]:
    file = library("pyarrow.ipc").open_file(path)
    yield from map(file.get_batch, range(file.num_record_batches))


def batches_of(path: Path) -> Iterator[Any] | None:
    """A file's rows, or None if it is of no known kind. As in heed, its first bytes decide."""
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return parquet_batches(path)
    if start == b"ARROW1":
        return arrow_file_batches(path)
    return iter(library("pyarrow.ipc").open_stream(path)) if path.suffix.lower() == ".arrow" else None


def files_under(source: str) -> dict[Path, Path]:
    """The files of a file, a folder or a glob, by their paths from the folder that they share."""
    matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    if not matches:
        raise Refusal(f"{source} does not exist")
    paths = [Path(os.path.abspath(match)) for match in matches]
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in paths])
    below = [
        Path(name) for path in paths for name in glob.glob(f"{glob.escape(str(path))}/**", recursive=True)
    ]
    return {path.relative_to(root): path for path in sorted(paths + below) if path.is_file()}


def texts_in(batch: Any, field: str) -> list[str | None]:
    if field not in batch.schema.names:
        raise Refusal(
            f"it has no column '{field}', but has {', '.join(batch.schema.names)}; name one with --field, "
            "or convert a table to forecast with --csv"
        )
    column = batch.column(field)
    texts = [text.decode() if isinstance(text, bytes) else text for text in column.to_pylist()]
    if not all(text is None or isinstance(text, str) for text in texts):
        raise Refusal(f"its column '{field}' holds {column.type}, not text; name another with --field")
    return texts


def records_in(batch: Any, field: str) -> list[Record | None]:
    """A record for each row, or None for a row without a text. Supervised data keeps its columns."""
    types = {column.name: column.type for column in batch.schema}
    if field not in types:
        if any(
            name in types and library("pyarrow").types.is_nested(types[name])
            for name in ("messages", "completion")
        ):
            raise Refusal("it holds chats; name the folder of the model whose template they need with --chat")
        for names in (["segments"], ["prompt", "completion"]):
            if set(names) <= set(types):
                return [None if None in row.values() else row for row in batch.select(names).to_pylist()]
    return [None if text is None else {field: text} for text in texts_in(batch, field)]


def texts_of(path: Path, field: str) -> Iterator[Record | None] | None:
    if (batches := batches_of(path)) is None:
        return None
    return (record for batch in batches for record in records_in(batch, field))


def json_rows(path: Path) -> Iterator[Any]:
    with library("pyarrow").input_stream(path) as file:  # which unpacks it by its name
        text = file.read().decode("utf-8-sig")
    if text.lstrip().startswith("["):
        yield from json.loads(text)
    else:
        yield from (json.loads(line) for line in text.split("\n") if line.strip())


def segments_of(row: Any, tokenizer: Any) -> list[Record]:
    """One record whose labelled segments are the assistant's turns.

    Some templates rewrite earlier turns, as by dropping their reasoning. Each turn then gets its own record.
    """
    names = ["messages"] if not isinstance(row, dict) or row.get("messages") else ["prompt", "completion"]
    parts = [row[name] for name in names if isinstance(row, dict) and isinstance(row.get(name), list)]
    messages = [message for part in parts for message in part]
    if not messages or not all(isinstance(message, dict) and "role" in message for message in messages):
        raise Refusal("it has no `messages`, each with a role")
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False, tools=row.get("tools"))
    first = len(parts[0]) if len(parts) == 2 else 0
    records: list[Record] = []
    so_far = None
    for turn in range(max(first, 1), len(messages)):
        if messages[turn]["role"] != "assistant" or messages[turn].get("weight") == 0:
            continue
        prompt, whole = render(messages[:turn], add_generation_prompt=True), render(messages[: turn + 1])
        if not whole.startswith(prompt):
            raise Refusal(f"the template's text for message {turn + 1} does not start with its prompt")
        if so_far is None or not prompt.startswith(so_far):
            records.append({"segments": []})
            so_far = ""
        records[-1]["segments"] += [
            {"text": prompt[len(so_far) :], "label": False},
            {"text": whole[len(prompt) :], "label": True},
        ]
        so_far = whole
    return records


def chats_of(path: Path, tokenizer: Any) -> Iterator[Record | None] | None:
    """The records of each chat, or None for one without an answer."""

    def records(rows: Iterator[Any]) -> Iterator[Record | None]:
        from jinja2 import TemplateError

        for number, row in enumerate(rows, 1):
            try:
                yield from segments_of(row, tokenizer) or (None,)
            except (Refusal, TemplateError, TypeError) as error:
                raise Refusal(f"record {number}: {error}") from error

    if (batches := batches_of(path)) is not None:
        return records(row for batch in batches for row in batch.to_pylist())
    return records(json_rows(path)) if {".json", ".jsonl", ".ndjson"} & set(path.suffixes) else None


def chat_tokenizer(model: str) -> Any:
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model, local_files_only=True)
    except ImportError as error:
        raise Refusal(f"--chat needs transformers and jinja2: {error}") from error
    except (OSError, ValueError) as error:
        raise Refusal(f"--chat {model} is not the folder of a model with a tokenizer: {error}") from error
    if not tokenizer.chat_template:
        raise Refusal(f"the model in {model} has no chat template; take its instruction-tuned version")
    return tokenizer


def write_records(records: Iterator[Record | None], target: Path) -> str:
    """Returns what to tell the user. The target's name decides whether it is compressed."""
    written = missing = 0
    with library("pyarrow").output_stream(target, buffer_size=1 << 20) as out:
        for record in records:
            if record is None:
                missing += 1
                continue
            out.write((json.dumps(record, ensure_ascii=False) + "\n").encode())
            written += 1
    return f"{written} texts" + (f", and {missing} rows without one are left out" if missing else "")


def table_rows(batches: Iterator[Any]) -> Iterator[Iterable[Any]]:
    pa = library("pyarrow")
    for index, batch in enumerate(batches):
        columns = [
            # Python's times stop at microseconds.
            (name, column.cast(pa.timestamp("us", column.type.tz), safe=False))
            if pa.types.is_timestamp(column.type)
            else (name, column)
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
            if not (
                name.startswith("__index_level_") and pa.types.is_integer(column.type)
            )  # pandas' row numbers
        ]
        if index == 0:
            yield [name for name, _ in columns]
        yield from zip(*(column.to_pylist() for _, column in columns), strict=True)


def sheets_of(path: Path) -> dict[str, Iterable[Iterable[Any]]]:
    """The rows of each sheet that has any, by the ending of its file. A formula gives its saved value."""
    if not zipfile.is_zipfile(path):
        raise Refusal("it is damaged or in Excel's old format; save it as .xlsx or as CSV")
    book = library("openpyxl").load_workbook(path, read_only=True, data_only=True)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs store too small a size.
    sheets = [sheet for sheet in book.worksheets if any(map(any, sheet.values))]
    width = {sheet: max(map(len, sheet.values)) for sheet in sheets}
    return {
        "-" + sheet.title.replace("/", "_") if len(sheets) > 1 else "": sheet.iter_rows(
            max_col=width[sheet], values_only=True
        )
        for sheet in sheets
    }


def cell_of(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe, as in the files that heed writes."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    is_formula = (
        isinstance(text, str) and re.match(r"\s*[=@+-]", text) and not re.fullmatch(r"[-+\d., eE%]*", text)
    )
    return "'" + text if is_formula else text


def write_rows(rows: Iterable[Iterable[Any]], target: Path) -> str:
    count = 0
    with target.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for row in rows:
            writer.writerow(map(cell_of, row))
            count += 1
    return f"{count} lines in {target.name}"


def convert_file(path: Path, plain: Path, read: Reader, suffix: str) -> Iterator[str]:
    """Writes beside `plain`, which has the source's name, and tells of each file."""

    def target(ending: str) -> Path:
        plain.parent.mkdir(parents=True, exist_ok=True)
        short = plain.with_name(plain.stem + ending)
        return plain.with_name(plain.name + ending) if short.exists() else short  # a.parquet beside a.arrow

    if suffix == ".csv" and path.suffix.lower() in WORKBOOKS and not path.name.startswith("~$"):
        for ending, rows in sheets_of(path).items():
            yield write_rows(rows, target(ending + suffix))
    elif suffix == ".csv" and (batches := batches_of(path)) is not None:
        yield write_rows(table_rows(batches), target(suffix))
    elif suffix != ".csv" and (records := read(path)) is not None:
        yield write_records(records, target(suffix))


def convert(source: str, output: Path, read: Reader, suffix: str) -> None:
    files = files_under(source)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Refusal(f"{output} is not an empty folder, so it is left alone; name a new one")
    output.parent.mkdir(parents=True, exist_ok=True)
    # A hidden draft and one rename, so that heed never meets half a corpus.
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
        draft = Path(scratch, "draft")
        for name, path in files.items():
            try:
                for said in convert_file(path, draft / name, read, suffix):
                    print(f"{name}: {said}", file=sys.stderr)
            except Exception as error:  # The libraries raise many kinds for a damaged file.
                raise Refusal(f"{path}: {error}") from error
        if not draft.exists():
            raise Refusal(
                f"{source} gives no Parquet or Arrow file, nor with --csv a workbook or with --chat JSON"
            )
        draft.rename(output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a file, a folder, or a glob in quotes")
    parser.add_argument("output", help="a new folder, which gets a file for each that is converted")
    parser.add_argument("--field", default="text", help="the column with the text (default: text)")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--zstd", action="store_true", help="compress the texts")
    kind.add_argument("--csv", action="store_true", help="write whole tables; the default for a workbook")
    parser.add_argument(
        "--chat", metavar="MODEL", help="turn `messages` into segments, by this model's template"
    )
    arguments = parser.parse_args()
    is_table = arguments.csv or arguments.source.lower().endswith(WORKBOOKS)
    try:
        read = functools.partial(texts_of, field=arguments.field)
        if arguments.chat is not None:
            read = functools.partial(chats_of, tokenizer=chat_tokenizer(arguments.chat))
        convert(
            arguments.source,
            Path(arguments.output).resolve(),
            read,
            ".csv" if is_table else ".jsonl.zst" if arguments.zstd else ".jsonl",
        )
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(arguments.output)
    return 0


if __name__ == "__main__":
    sys.exit(main())
