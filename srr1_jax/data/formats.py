"""The table of readers by suffix, and the readers of Parquet and of documents."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import yaml
lazy import pyarrow.parquet

from srr1_jax.data.columns import Columns
from srr1_jax.data.converted import MEDIA_TYPES, convert
from srr1_jax.data.files import OPENERS, format_of, open_bytes, open_text, uncompressed_name
from srr1_jax.data.json_rows import json_rows
from srr1_jax.data.limits import OVER_THE_LIMIT, ROW_CHARACTERS
from srr1_jax.data.rows import Row
from srr1_jax.data.table_rows import TABLE_SUFFIXES, table_rows
from srr1_jax.errors import UserError

DOCUMENT_SUFFIXES = (".txt", ".md", ".markdown", ".rst", *MEDIA_TYPES)
_FRONT_MATTER = re.compile(r"---[ \t]*\n((?:.*\n)*?)---[ \t]*(?:\n|\Z)")
# `*+` gives no white space back, which would take time by the square of its length.
_HEADING = re.compile(r"\s*+(?:#{1,6}[ \t]+(.+)|(?:=+[ \t]*\n)?(.+)\n=+[ \t]*)(?:\n|\Z)")


def read_document(path: Path) -> tuple[str, str, bool]:
    """The title, the text, and whether the file opens like front matter."""
    name = uncompressed_name(path.name).stem.replace("_", " ")
    if format_of(path.name) in MEDIA_TYPES:
        title, text = convert(path)
        return title or name, text, False
    with open_text(path) as stream:
        if len(text := stream.read(ROW_CHARACTERS + 1)) > ROW_CHARACTERS:
            raise UserError(f"{path}: {OVER_THE_LIMIT}; split the file")
    title = ""
    if (front := _FRONT_MATTER.match(text)) and isinstance(fields := _front_matter(front[1]), dict):
        title, text = str(fields.get("title") or fields.get("Title") or "").strip(), text[front.end() :]
    heading = _HEADING.match(text)
    if heading and text[heading.end() :].strip() and title in ("", *heading.groups()):
        title, text = heading[1] or heading[2], text[heading.end() :]
    return title or name, text, bool(front)


def _front_matter(text: str) -> object:
    """The fields of a document's front matter; no dict if it is only prose between two `---` lines."""
    try:
        return yaml.load(text or "{}", yaml.CBaseLoader)  # the base loader keeps `007` and `No` as written
    except yaml.YAMLError:  # people type `title: Tesla: a history`
        return {"title": found[1].strip("\"' ")} if (found := re.search(r"(?m)^title:(.+)", text)) else None


def _parquet_rows(path: Path, _: Columns) -> Iterator[Row]:
    with open_bytes(path) as stream, ExitStack() as stack:
        if path.suffix.lower() in OPENERS:  # Parquet is read from its end, which such a stream cannot seek
            packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, stream)
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            records = (r for batch in table.iter_batches(256, use_threads=False) for r in batch.to_pylist())
            yield from (Row(str(path), "row", number, record) for number, record in enumerate(records, 1))
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from error


READERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows),
    **dict.fromkeys(TABLE_SUFFIXES, table_rows),
    ".parquet": _parquet_rows,
}
