"""An even sample of the runs' episodes in whole groups, chosen without parsing their files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from etils import epath

from srr1_jax.episode import Record
from srr1_jax.errors import expecting
from srr1_jax.report.runs import SavedRun, evaluation_settings


class EpisodeFiles(NamedTuple):
    """The files that hold one run's training episodes, or those of one of its evaluations."""

    run: int
    split: str
    settings: Record
    files: list[epath.Path]


class SavedLine(NamedTuple):
    """One episode, as it stands in its file."""

    file: epath.Path
    number: int
    text: bytes

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.number},"


Group = list[SavedLine]  # the episodes that were played together for one question


def sample_groups(runs: Sequence[SavedRun], most: int) -> tuple[list[tuple[EpisodeFiles, Group]], int]:
    """Groups that hold at most `most` episodes, or else one group; and how many episodes there are."""
    sources = [source for index, run in enumerate(runs) for source in _sources(index, run)]
    kept, totals = zip(*(_thinned(_groups(source.files), most) for source in sources), strict=True)
    shares = [len(groups) for groups in kept] if sum(totals) <= most else _shares(kept, most)
    chosen = zip(sources, map(_spread, kept, shares, strict=True), strict=True)
    return [(source, group) for source, groups in chosen for group in groups], sum(totals)


def _sources(index: int, run: SavedRun) -> Iterator[EpisodeFiles]:
    before = run.evaluation.before if run.evaluation else None
    for split, evaluation in (("evaluation", run.evaluation), ("before RL", before)):
        if evaluation and evaluation.episodes.exists():
            yield EpisodeFiles(index, split, evaluation_settings(evaluation), [evaluation.episodes])
    yield EpisodeFiles(index, "training", run.settings, sorted(run.folder.glob("episodes/step-*.jsonl")))


def _groups(files: Iterable[epath.Path]) -> Iterator[Group]:
    """A group's episodes are on consecutive lines, where `sample` counts them from 0."""
    for file in files:
        group: Group = []
        with file.open("rb") as stream:
            for number, text in enumerate(stream, 1):
                line = SavedLine(file, number, text)
                if group and not _sample_number(line):
                    yield group
                    group = []
                group.append(line)
        if group:
            yield group


def _sample_number(line: SavedLine) -> int:
    """The key is near the line's end, and that end parses alone unless the key is in a nested object."""
    _, key, end = line.text.rpartition(b'"sample":')
    if not key:
        return 0
    with suppress(ValueError):
        return json.loads(b"{" + key + end)["sample"]
    with expecting("an episode", line.place):
        return json.loads(line.text).get("sample", 0)


def _thinned(groups: Iterable[Group], least: int) -> tuple[list[Group], int]:
    """Every n-th group, and the count of all episodes, in one pass.

    n doubles whenever twice `least` episodes are held.
    """
    kept: list[Group] = []
    stride, held, total = 1, 0, 0
    for index, group in enumerate(groups):
        total += len(group)
        if index % stride == 0:
            kept.append(group)
            held += len(group)
            if held > 2 * least and len(kept) > 1:
                kept, stride = kept[::2], stride * 2
                held = sum(map(len, kept))
    return kept, total


def _shares(sources: Sequence[Sequence[Group]], most: int) -> list[int]:
    """How many groups each source gives. The one that has the fewest episodes so far gives the next.

    So training does not crowd out evaluation, and what a small source leaves is passed on.
    """
    sizes = [max(map(len, groups), default=0) for groups in sources]
    shares, room = [0] * len(sources), most

    def can_give(index: int) -> bool:
        return shares[index] < len(sources[index]) and (sizes[index] <= room or room == most)

    while able := list(filter(can_give, range(len(sources)))):
        index = min(able, key=lambda index: (shares[index] * sizes[index], sizes[index] > room))
        shares[index] += 1
        room -= sizes[index]
    return shares


def _spread[T](items: Sequence[T], count: int) -> list[T]:
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
