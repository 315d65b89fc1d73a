"""What a source string names: its files, its fingerprint and its label."""

import hashlib
import json
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from wcmatch.glob import GLOBSTAR, glob

from srr1_jax.config.lists import FIRST_EDITION
from srr1_jax.data import builtin
from srr1_jax.data.columns import Columns
from srr1_jax.data.converted import MEDIA_TYPES
from srr1_jax.data.files import format_of, uncompressed_name
from srr1_jax.data.formats import DOCUMENT_SUFFIXES, READERS, read_document
from srr1_jax.data.hub import PREFIX, File, hub_files
from srr1_jax.errors import UserError
from srr1_jax.system.digests import digest, file_digest
from srr1_jax.system.progress import say

SUFFIXES = (*READERS, *DOCUMENT_SUFFIXES)
SINCE_FORMAT_2 = (".xlsx", *MEDIA_TYPES)


def _local_files(source: str) -> list[File]:
    """The files that a path or a glob names. Only the part of it that does not exist is a pattern."""
    path = Path(os.path.expanduser(source))
    root = next(place for place in (path, *path.parents) if os.path.lexists(place))
    rest = str(path.relative_to(root))
    if not source or not (found := [""] if root == path else glob(rest, root_dir=root, flags=GLOBSTAR)):
        kinds = f"a path, a glob, {PREFIX}datasets/OWNER/REPO/PATH or one of {', '.join(builtin.SIDES)}"
        raise UserError(f"{source!r}: no such file or folder; a source is {kinds}")
    return sorted({File(name) for match in found for name in _below(str(root / match))})


def _below(path: str, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The files at or below a path. A link to a folder on the way there is not followed."""
    if not os.path.isdir(path):
        yield path
    elif not any(folder.is_relative_to(os.path.realpath(path)) for folder in above):
        for name in glob(
            "*", root_dir=path, exclude=["~$*.xlsx", "~$*.docx"]
        ):  # Office's marks of open files
            yield from _below(os.path.join(path, name), (*above, Path(path).resolve()))


def source_files(source: str, suffixes: Collection[str], quiet: bool = False) -> list[File]:
    """The source's files with these suffixes, in order. A notice counts the others."""
    files = hub_files(source) if source.startswith(PREFIX) else _local_files(source)
    if len(files) == 1 and (suffix := format_of(name := files[0].name)) in (".zip", ".tar", ".tgz"):
        command = "unzip" if suffix == ".zip" else "tar -xf"
        raise UserError(f"{name} is an archive: unpack it with `{command} {shlex.quote(name)}`")
    present = (file for file in files if len(files) == 1 or file.blob or os.path.isfile(file.name))
    if not (wanted := [file for file in present if format_of(file.name) in suffixes]):
        raise UserError(f"{source}: unknown format; expected a file ending in one of {', '.join(suffixes)}")
    if not quiet and (others := sorted(file.name for file in {*files} - {*wanted})):
        say(f"{source}: left out {len(others):,} file(s) of other kinds or broken links, such as {others[0]}")
    return wanted


def folder_titles(documents: Collection[File]) -> dict[File, str]:
    """For documents that share their name and their title, titles such as `tesla/index` and `ford/index`."""
    stems = {file: os.path.basename(file.name) for file in documents}
    counts, alike, titles = Counter(stems.values()), defaultdict(list), {}
    for file in (file for file in documents if counts[stems[file]] > 1):
        alike[stems[file], read_document(file.fetch())[0]].append(file)
    for (_, title), files in alike.items():
        shared = os.path.commonpath([os.path.dirname(file.name) for file in files])
        for file in files:
            if folders := Path(file.name).parent.relative_to(shared).parts:
                titles[file] = "/".join([*folders, title])
    return titles


def fingerprint(source: str, format: int = 2) -> str:
    """A hash of the source's content. It equals version 0.1.0's (format 1) where the passages do."""
    if source in builtin.SOURCES:  # `digest` would sort the records' keys, and so change the value
        return hashlib.sha256(json.dumps(builtin.records(source)).encode()).hexdigest()
    files = [
        f
        for f in source_files(source, SUFFIXES, True)
        if format > 1 or format_of(f.name) not in SINCE_FORMAT_2
    ]
    digests = [file.blob or file_digest(file.name) for file in files]
    documents = [file for file in files if format_of(file.name) in DOCUMENT_SUFFIXES]
    if any(format_of(file.name) in MEDIA_TYPES for file in documents):  # converting them would take long
        shared = os.path.commonpath([os.path.dirname(os.path.abspath(file.name)) for file in documents])
        return digest([digests, [os.path.relpath(file.name, shared) for file in documents], format], 64)
    if format > 1 and source.startswith(PREFIX):
        if documents or "kilt" in source.lower():  # only a download would show if their titles changed
            return digest([digests, [file.name for file in documents], format], 64)
    elif format > 1 and ((told := folder_titles(documents)) or any(map(_has_new_title, files))):
        return digest([digests, [told.get(f) or read_document(f.fetch())[0] for f in documents], format], 64)
    # A document's file name can be its title, and so is content.
    return digest([digests, [Path(file.name).name for file in documents]], 64)


def _has_new_title(file: File) -> bool:
    """Whether the file has front matter or KILT's titles, which format 1 read otherwise."""
    with suppress(UserError, StopIteration):  # reading it will say what is wrong
        if format_of(file.name) in DOCUMENT_SUFFIXES:
            return read_document(file.fetch())[2]
        row = next(READERS[format_of(file.name)](file.fetch(), Columns("retriever.columns")))
        return not row.get("title") and "'wikipedia_title':" in str(row.fields)
    return False


def source_name(source: str) -> str:
    """A label for tables: the last two names of the path before any glob, without the format's suffix."""
    if source in builtin.SOURCES:
        return source.removesuffix(FIRST_EDITION)  # so that the questions of both editions pair up
    path = Path(os.path.abspath(os.path.expanduser(source)))
    names = source.strip("/").split("/")[4:] if source.startswith(PREFIX) else list(path.parts[1:])
    if not os.path.exists(path):
        names = list(takewhile(lambda name: not {*name} & {*"*?["}, names))
    if names and format_of(names[-1]) in SUFFIXES:
        names[-1] = uncompressed_name(names[-1]).stem
    return "/".join(names[-2:]) or source
