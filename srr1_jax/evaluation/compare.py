"""Saved evaluations side by side, with means over seeds, and paired differences against the first."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice, takewhile
from operator import attrgetter
from typing import NamedTuple

from etils import epath

from srr1_jax.config.loading import share_a_prompt
from srr1_jax.errors import UserError
from srr1_jax.evaluation.measures import Scores
from srr1_jax.evaluation.saved import SavedEvaluation
from srr1_jax.evaluation.seeds import between, on_shared_questions, over_seeds
from srr1_jax.run.identity import confounders
from srr1_jax.system.json_types import JsonObject
from srr1_jax.system.storage import PathLike, locate


class Comparison(NamedTuple):
    """The rows of several evaluations, followed by their paired differences from the first."""

    rows: list[JsonObject]
    notes: list[str]  # what a reader must know before trusting the differences


class Seeds(NamedTuple):
    """The evaluations of one recipe. Most often there is only one."""

    name: str
    members: Sequence[SavedEvaluation]

    @property
    def methods(self) -> list[str]:
        return [name for name in self.members[0].scores if all(name in e.scores for e in self.members)]

    def scores(self, method: str) -> list[Scores]:
        return [each.scores[method] for each in sorted(self.members, key=attrgetter("seeds"))]


def compare(paths: Sequence[PathLike], seeds: Sequence[Sequence[PathLike]] = ()) -> Comparison:
    """Each list in `seeds` is taken as one recipe. Among `paths`, the seeds of a recipe are recognised."""
    return join_groups(find_groups(paths, seeds))


def find_groups(paths: Sequence[PathLike], seeds: Sequence[Sequence[PathLike]]) -> list[Seeds]:
    if not (paths or seeds):
        raise UserError("name an evaluation's folder or a workdir")
    for group in seeds:
        if len({locate(path) for path in group}) < len(group):
            raise UserError("a group of seeds names the same folder twice")
    found = iter(find_all([*paths, *(path for group in seeds for path in group)]))
    recognised = _by_recipe(list(islice(found, len(paths))))
    return _named([*recognised, *(list(islice(found, len(group))) for group in seeds)])


def find_all(paths: Sequence[PathLike]) -> list[SavedEvaluation]:
    folders, evaluations = [locate(path) for path in paths], []
    for folder, name in zip(folders, run_names(folders), strict=True):
        if not (evaluation := SavedEvaluation.find(folder, name)):
            raise UserError(f"{folder} holds no finished evaluation; `eval --output` writes one")
        evaluations.append(evaluation)
    return evaluations


def join(evaluations: Sequence[SavedEvaluation]) -> Comparison:
    return join_groups(_named(_by_recipe(evaluations)))


def join_groups(groups: Sequence[Seeds]) -> Comparison:
    """A recipe that stands alone is compared with its own weights before RL."""
    pairs = [(other, groups[0]) for other in groups[1:]]
    if len(groups) == 1 and all(each.before for each in groups[0].members):
        before = Seeds(f"{groups[0].name} before RL", [e.before for e in groups[0].members if e.before])
        pairs, groups = [(groups[0], before)], [groups[0], before]
    parts = [*map(_listed, groups), *(_against(*pair) for pair in pairs)]
    notes = dict.fromkeys(note for part in parts for note in part.notes)
    return Comparison([row for part in parts for row in part.rows], list(notes))


def remarks(evaluations: Sequence[SavedEvaluation]) -> list[str]:
    """The notes saved with each evaluation, each after that evaluation's name."""
    return [f"{each.name}: {note}" for each in evaluations for note in each.notes]


def run_names(folders: Sequence[epath.Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    for depth in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = ["/".join(folder.parts[-depth:]) for folder in folders]
        if len(set(names)) == len(set(folders)):
            break
    return told_apart(names)


def told_apart(names: Sequence[str]) -> list[str]:
    """The names, with `(2)`, `(3)` and so on after each repeat."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return numbered


def _by_recipe(evaluations: Sequence[SavedEvaluation]) -> list[list[SavedEvaluation]]:
    groups: list[list[SavedEvaluation]] = []
    for new in evaluations:
        alike = (g for g in groups if all(e.recipe == new.recipe and e.seeds != new.seeds for e in g))
        if group := next(alike, None):
            group.append(new)
        else:
            groups.append([new])
    return groups


def _named(groups: Sequence[Sequence[SavedEvaluation]]) -> list[Seeds]:
    def name(group: Sequence[SavedEvaluation]) -> str:
        letters = zip(*(each.name for each in group), strict=False)
        start = "".join(same[0] for same in takewhile(lambda column: len(set(column)) == 1, letters))
        return start if len(group) == 1 else f"{start or group[0].name}… ({len(group)} seeds)"

    return list(map(Seeds, told_apart([name(group) for group in groups]), groups, strict=True))


def _listed(group: Seeds) -> Comparison:
    """Each evaluation's own rows and, if there are several, their mean."""
    first, *others = group.members
    notes: list[str] = []
    rows = [row for each in group.members for row in each.rows]
    if not others:
        return Comparison(rows, notes)
    is_start = first.folder.name.startswith("before-")  # which seeds may well share
    if not is_start and any(other.settings.get("model") == first.settings.get("model") for other in others):
        notes.append(
            f"{group.name} repeats the same weights, so its spread is of sampling and not of training"
        )
    for other in others:
        if other.scores.keys() != first.scores.keys():
            notes.append(
                f"{other.name} and {first.name} have different methods; only the others are averaged"
            )
        notes += _conditions(other, first, {method: method for method in group.methods}, {"seed"})
    for method in group.methods:
        for other in others:
            notes += _questions(other, first, method, method)
        means = over_seeds(on_shared_questions(group.scores(method)))
        rows += [{"run": group.name, "method": method} | row for row in means]
    return Comparison(rows, notes)


def _against(other: Seeds, first: Seeds) -> Comparison:
    is_one_each = len(other.methods) == len(first.methods) == 1
    partners = {method: first.methods[0] if is_one_each else method for method in other.methods}
    paired = {method: partner for method, partner in partners.items() if partner in first.methods}
    ours, theirs = (sorted(each.seeds for each in group.members) for group in (other, first))
    is_single = len(ours) == len(theirs) == 1
    rows, notes = (
        [],
        _conditions(other.members[0], first.members[0], paired, set() if is_single else {"seed"}),
    )
    if not is_single:
        lone = (group.name for group in (other, first) if len(group.members) == 1)
        notes += [f"{name} is one seed, so the intervals lack its variation between seeds" for name in lone]
    for method, partner in partners.items():
        if method not in paired:
            notes.append(f"{first.name} has no {method}, so that of {other.name} is not paired")
            continue
        if not share_a_prompt(method, partner):
            notes.append(f"{method} and {partner} may define reward differently; compare their EM and F1")
        notes += _questions(other.members[0], first.members[0], method, partner)
        shared = on_shared_questions([*first.scores(partner), *other.scores(method)])
        matched = is_single or (ours == theirs and len(set(ours)) == len(ours))
        label = method if partner == method else f"{method} minus {partner}"
        labels = {"run": other.name, "versus": first.name, "method": label}
        rows += [labels | row for row in between(shared[len(theirs) :], shared[: len(theirs)], matched)]
    return Comparison(rows, notes)


def _conditions(
    other: SavedEvaluation, first: SavedEvaluation, methods: dict[str, str], intended: set[str]
) -> list[str]:
    changed = [name for name in confounders(other.settings, first.settings, methods) if name not in intended]
    return [f"{other.name} and {first.name} differ in {', '.join(changed)}"] * bool(changed)


def _questions(other: SavedEvaluation, first: SavedEvaluation, method: str, partner: str) -> list[str]:
    scores, baseline, notes = other.scores[method], first.scores[partner], []
    for dataset in dict.fromkeys(dataset for dataset, _ in [*baseline, *scores]):
        ours, theirs = (each.get((dataset, ""), {}).keys() for each in (scores, baseline))
        if ours != theirs:
            outcome = f"only the {len(ours & theirs):,} in common are" if ours & theirs else "none is"
            notes.append(
                f"{other.name} and {first.name} have different questions for {dataset} "
                f"({len(ours):,} and {len(theirs):,}); {outcome} paired"
            )
    return notes
