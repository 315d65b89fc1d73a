"""An evaluation's folder: whose it is, and the episodes that it holds so far."""

import uuid
from collections.abc import Sequence

from etils import epath

from srr1_jax.config import flatten
from srr1_jax.episode import Record
from srr1_jax.errors import UserError, expecting
from srr1_jax.run.identity import differing
from srr1_jax.system.progress import say
from srr1_jax.system.storage import copy_file, move, read_json, read_lines, write_json, write_lines

FILES = ("results.json", "results.md", "episodes.jsonl", "unfinished", "settings.json")
Task = tuple[str, str, str, int]  # method, data set, question id, sample


class EvaluationFolder:
    """`settings` is the identity of the evaluation that wants the folder."""

    def __init__(self, path: epath.Path, settings: Record) -> None:
        self.path, self._settings = path, settings

    def check(self) -> None:
        """Refuse a folder that holds another evaluation, or files that this one would replace."""
        if not (file := self.path / "settings.json").exists():
            if any((self.path / name).exists() for name in FILES):
                raise UserError(f"{self.path} already holds results; choose a new --output")
            return
        with expecting("an evaluation's settings", file):
            before, now = flatten(read_json(file)), flatten(self._settings)
        if "scoring" in before:
            changed = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
        else:  # format 1 hashed its inputs in other ways
            hashed = ("model", "data.", "corpus", "prompts.", "code")
            changed = [key for key in differing(before, now) if not key.startswith(hashed)]
        if changed:
            raise UserError(
                f"{self.path} holds an evaluation with another {', '.join(changed)}; choose a new --output"
            )
        if "scoring" not in before:
            set_aside(self.path, "format-1", "It does not record which weights it scored, so it starts again")

    def claim(self) -> str:
        """Returns the text of `settings.json`."""
        self.check()
        write_json(self.path / "settings.json", self._settings)
        return (self.path / "settings.json").read_text(encoding="utf-8")

    def episodes(self) -> dict[Task, Record]:
        files = [self.path / "episodes.jsonl", *self.path.glob("unfinished/*.jsonl")]
        records = (record for file in files for record in read_lines(file))
        return {(r["method"], r["dataset"], r["id"], r.get("sample", 0)): r for r in records}

    def add(self, records: Sequence[Record]) -> None:
        write_lines(self.path / "unfinished" / f"{uuid.uuid4().hex}.jsonl", records)


def publish(finished: epath.Path) -> None:
    """Copy a run's newest evaluation up into its `eval/`."""
    if (finished.parent / "settings.json").exists():  # 0.1.0 let `eval --output` write there
        set_aside(finished.parent, "earlier", "The run's own takes its place")
    for name in ("episodes.jsonl", "results.md", "results.json"):
        copy_file(finished / name, finished.parent / name)


def set_aside(folder: epath.Path, name: str, reason: str) -> None:
    """Move the evaluation in `folder` into a folder below it."""
    for file in FILES:
        if (folder / file).exists():
            move(folder / file, folder / name / file)
    say(f"The evaluation in {folder} is now in {folder / name}. {reason}.")
