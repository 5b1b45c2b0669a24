#!/usr/bin/env python3
"""Turns files that heed does not read into JSON Lines: Parquet and Arrow, and chats into segments."""

import argparse
import functools
import glob
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    sys.exit(f"error: this needs pyarrow; install it with:\n  {sys.executable} -m pip install pyarrow")

ROWS_AT_ONCE = 1024
Record = dict[str, Any]


class Refusal(Exception):
    """A wrong argument or file."""


def parquet_batches(path: Path) -> Iterator[Any]:
    yield from pq.ParquetFile(path).iter_batches(ROWS_AT_ONCE)


def arrow_file_batches(path: Path) -> Iterator[Any]:
    file = pa.ipc.open_file(path)
    yield from map(file.get_batch, range(file.num_record_batches))


def batches_of(path: Path) -> Iterator[Any] | None:
    """A file's rows, or None if it is of no known kind. As in heed, its first bytes decide."""
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return parquet_batches(path)
    if start == b"ARROW1":
        return arrow_file_batches(path)
    return iter(pa.ipc.open_stream(path)) if path.suffix.lower() == ".arrow" else None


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
            f"it has no column '{field}', but has {', '.join(batch.schema.names)}; name one with --field"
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
        if any(name in types and pa.types.is_nested(types[name]) for name in ("messages", "completion")):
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
    with pa.input_stream(path) as file:  # which unpacks it by its name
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
                yield from segments_of(row, tokenizer) or [None]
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
    with pa.output_stream(target, buffer_size=1 << 20) as out:
        for record in records:
            if record is None:
                missing += 1
                continue
            out.write((json.dumps(record, ensure_ascii=False) + "\n").encode())
            written += 1
    return f"{written} texts" + (f", and {missing} rows without one are left out" if missing else "")


def convert(
    source: str, output: Path, read: Callable[[Path], Iterator[Record | None] | None], suffix: str
) -> None:
    files = files_under(source)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Refusal(f"{output} is not an empty folder, so it is left alone; name a new one")
    output.parent.mkdir(parents=True, exist_ok=True)
    # A hidden draft and one rename, so that heed never meets half a corpus.
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
        draft = Path(scratch, "draft")
        for name, path in files.items():
            try:
                if (records := read(path)) is None:
                    continue
                target = draft / name.with_suffix(suffix)
                if target.exists():  # as for a.parquet beside a.arrow
                    target = draft / f"{name}{suffix}"
                target.parent.mkdir(parents=True, exist_ok=True)
                print(f"{name}: {write_records(records, target)}", file=sys.stderr)
            except (Refusal, OSError, ValueError, pa.ArrowException) as error:
                raise Refusal(f"{path}: {error}") from error
        if not draft.exists():
            raise Refusal(f"{source} gives no Parquet or Arrow file, or with --chat JSON")
        draft.rename(output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a file, a folder, or a glob in quotes")
    parser.add_argument("output", help="a new folder, which gets a file for each that is converted")
    parser.add_argument("--field", default="text", help="the column with the text (default: text)")
    parser.add_argument("--zstd", action="store_true", help="compress the files")
    parser.add_argument(
        "--chat", metavar="MODEL", help="turn `messages` into segments, by this model's template"
    )
    arguments = parser.parse_args()
    try:
        read = functools.partial(texts_of, field=arguments.field)
        if arguments.chat is not None:
            read = functools.partial(chats_of, tokenizer=chat_tokenizer(arguments.chat))
        convert(
            arguments.source,
            Path(arguments.output).resolve(),
            read,
            ".jsonl.zst" if arguments.zstd else ".jsonl",
        )
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(arguments.output)
    return 0


if __name__ == "__main__":
    sys.exit(main())
