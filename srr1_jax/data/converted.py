"""HTML, PDF and Word files as plain text."""

import re
from pathlib import Path

lazy import xberg

from srr1_jax.data.files import format_of, open_bytes
from srr1_jax.system.calls import CallPool
from srr1_jax.system.extras import require

HTML = "text/html"
MEDIA_TYPES = {
    ".html": HTML,
    ".htm": HTML,
    ".pdf": "application/pdf",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
}
_IMAGE = re.compile(r"!\[[^][\n]*\]\([^()\s]*\)")  # as the converter writes one


def convert(path: Path) -> tuple[str, str]:
    """The title and the text. Only a web page's title counts, since others are seldom set with care."""
    require("documents", path)
    kind = MEDIA_TYPES[format_of(path.name)]
    with open_bytes(path) as stream:
        given = xberg.ExtractInput(kind="bytes", bytes=stream.read(), mime_type=kind)
    # Without OCR, nothing is downloaded. Without the cache, no copy of the text is left behind.
    settings = xberg.ExtractionConfig(use_cache=False, disable_ocr=True)
    calls = CallPool("documents", 1, None)
    (document,) = calls.submit(f"reading {path}", xberg.extract, given, settings).result().results
    title = document.metadata.title if kind == HTML else ""
    return (title or "").strip(), _IMAGE.sub("", document.content)
