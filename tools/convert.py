#!/usr/bin/env python3
"""Turns files that heed does not read into ones that it does: Parquet and Arrow into JSON Lines."""

import argparse
import glob
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    sys.exit(f"error: this needs pyarrow; install it with:\n  {sys.executable} -m pip install pyarrow")

ROWS_AT_ONCE = 1024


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


def write_texts(batches: Iterator[Any], target: Path, field: str) -> str:
    """Returns what to tell the user. The target's name decides whether it is compressed."""
    written = missing = 0
    with pa.output_stream(target) as out:
        for batch in batches:
            lines = [
                json.dumps({field: text}, ensure_ascii=False) + "\n"
                for text in texts_in(batch, field)
                if text is not None
            ]
            out.write("".join(lines).encode())
            written += len(lines)
            missing += len(batch) - len(lines)
    return f"{written} texts" + (f", and {missing} rows without one are left out" if missing else "")


def convert(source: str, output: Path, field: str, suffix: str) -> None:
    files = files_under(source)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Refusal(f"{output} is not an empty folder, so it is left alone; name a new one")
    output.parent.mkdir(parents=True, exist_ok=True)
    # A hidden draft and one rename, so that heed never meets half a corpus.
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
        draft = Path(scratch, "draft")
        for name, path in files.items():
            try:
                if (batches := batches_of(path)) is None:
                    continue
                target = draft / name.with_suffix(suffix)
                if target.exists():  # as for a.parquet beside a.arrow
                    target = draft / f"{name}{suffix}"
                target.parent.mkdir(parents=True, exist_ok=True)
                print(f"{name}: {write_texts(batches, target, field)}", file=sys.stderr)
            except (Refusal, OSError, UnicodeError, pa.ArrowException) as error:
                raise Refusal(f"{path}: {error}") from error
        if not draft.exists():
            raise Refusal(f"{source} gives no Parquet or Arrow file")
        draft.rename(output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a file, a folder, or a glob in quotes")
    parser.add_argument("output", help="a new folder, which gets a file for each that is converted")
    parser.add_argument("--field", default="text", help="the column with the text (default: text)")
    parser.add_argument("--zstd", action="store_true", help="compress the files")
    arguments = parser.parse_args()
    try:
        convert(
            arguments.source,
            Path(arguments.output).resolve(),
            arguments.field,
            ".jsonl.zst" if arguments.zstd else ".jsonl",
        )
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(arguments.output)
    return 0


if __name__ == "__main__":
    sys.exit(main())
