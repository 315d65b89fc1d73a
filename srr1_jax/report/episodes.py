"""Saved episodes as the page's script needs them."""

import hashlib
import json
from collections.abc import Sequence

from srr1_jax.episode import Episode, Record
from srr1_jax.errors import expecting
from srr1_jax.report.migration import migrated
from srr1_jax.report.runs import SavedRun
from srr1_jax.report.sample import EpisodeFiles, SavedLine, sample_groups

MEASURES = ("reward", "em", "f1", "searches", "sampled_tokens", "input_tokens")
GATES = ("format", "retrieved", "refined")
MALFORMED = "F = 0"  # how a built-in reward begins the term that says what is wrong with a format


def sample_episodes(runs: Sequence[SavedRun], most: int) -> tuple[list[Record], int]:
    """The episodes of `sample_groups`, and how many there are in all."""
    groups, total = sample_groups(runs, most)
    episodes = []
    for number, (source, group) in enumerate(groups):
        for line in group:
            with expecting("an episode", line.place):
                record = migrated(json.loads(line.text), source.settings)
                origin = _origin(runs[source.run], source, line)
                episodes.append(origin | {"group": number} | _view(record, source.settings))
    return episodes, total


def _origin(run: SavedRun, source: EpisodeFiles, line: SavedLine) -> Record:
    """Where an episode is saved. Links use its `key`, which is the same in any sample of any later page."""
    place = f"{'/'.join(line.file.parts[len(run.folder.parts) :])}, line {line.number}"
    key = hashlib.sha256(place.encode() + line.text).hexdigest()[:10]
    return {"run": source.run, "split": source.split, "key": f"{source.run}-{key}", "place": place}


def _view(record: Record, settings: Record) -> Record:
    parts = record["parts"]
    terms = [(str(reason), float(amount)) for reason, amount in record["terms"]]
    gates = {name: parts[name] > 0 for name in GATES if name in parts}
    return {
        # The page shows no other column of the question's row.
        **Episode.from_record(record | {"metadata": {}, "dropped": []}).to_record(),
        "dropped": record["dropped"] and [int(index) for index in record["dropped"]],
        **{name: float(record[name]) for name in MEASURES},
        **{name: record.get(name) for name in ("prediction", "dataset", "step", "advantage")},
        **gates,
        "fault": _fault(terms, gates.get("format", True)),
        "terms": terms or _parts_as_rows(record, settings.get("reward.function") or record["method"]),
    }


def _fault(terms: Sequence[tuple[str, float]], is_formed: bool) -> str:
    """What the reward found wrong with the format."""
    unexplained = "" if is_formed else f"{MALFORMED}: the reward's terms do not say what is wrong"
    return next((reason for reason, _ in terms if reason.startswith(f"{MALFORMED}:")), unexplained)


def _parts_as_rows(record: Record, origin: str) -> list[tuple[str, float | None]]:
    """The table of a reward that gave no terms: its total, and then its parts, which add nothing to that."""
    parts = [(f"{name} = {value:.3g}", None) for name, value in record["parts"].items()]
    return [(f"From {origin}", record["reward"]), *parts]
