"""A finished evaluation, read back from its folder."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from etils import epath

from srr1_jax.errors import UserError, expecting
from srr1_jax.evaluation.measures import Scores, scores_by_method
from srr1_jax.evaluation.tables import cells
from srr1_jax.run.identity import recipe_and_seed
from srr1_jax.system.digests import digest
from srr1_jax.system.json_types import JsonObject
from srr1_jax.system.storage import read_json, read_lines

PHASES = ("untrained", "warm_start", "rl")


@dataclass(frozen=True)
class SavedEvaluation:
    """A finished evaluation, as read from the `results.json` in `folder`."""

    name: str
    folder: epath.Path
    rows: list[JsonObject]
    settings: JsonObject
    sources: JsonObject
    notes: list[str]

    @classmethod
    def find(cls, path: epath.Path, name: str) -> Self | None:
        """The evaluation in `path`. Of a workdir's several, it is the one of the latest step."""
        files = [path / "eval" / "results.json", path / "results.json"]
        for pattern in ("eval/rl-*", "validation/rl-*"):
            files += [folder / "results.json" for folder in sorted(path.glob(pattern), reverse=True)]
        found = [cls.read(file, name) for file in files if file.exists()]
        # On a tie the first wins, which is the run's final evaluation.
        newest = max(found, key=lambda evaluation: evaluation.progress, default=None)
        with expecting("a run's metrics", path / "metrics.jsonl"):
            steps = [line["step"] for line in read_lines(path / "metrics.jsonl") if line["phase"] == "rl"]
        if newest and steps and (PHASES.index("rl"), max(steps)) > newest.progress:
            newest.notes.append(f"The run has reached RL step {max(steps)}, which has not been evaluated")
        return newest

    @classmethod
    def read(cls, file: epath.Path, name: str) -> Self:
        results = read_json(file)
        with expecting("an evaluation's results", file):
            settings, sources = dict(results["settings"]), dict(results["sources"])
            # Format 1 has the phase and step only within the model's identity.
            if old := re.search(r", (rl|warm_start) step (\d+)$", settings.get("model", "")):
                sources |= {"phase": old[1], "step": int(old[2])}
            weights = {key: sources[key] for key in ("phase", "step") if key in sources}
            rows = [{"run": name} | weights | row for row in results["rows"]]
            cells(rows)  # fails here, where the file can be named, if a row lacks a column
            return cls(name, file.parent, rows, settings, sources, list(results.get("notes", ())))

    @property
    def progress(self) -> tuple[int, int]:
        return PHASES.index(self.sources.get("phase", "untrained")), self.sources.get("step", 0)

    @cached_property
    def before(self) -> Self | None:
        """The same evaluation of the weights with which RL began, if the run made one."""
        name = self.sources.get("before")
        files = (folder / name / "results.json" for folder in (self.folder, self.folder.parent) if name)
        return next((self.read(file, f"{self.name} before RL") for file in files if file.exists()), None)

    @cached_property
    def recipe(self) -> str:
        """What is the same in two evaluations that differ in their seeds alone."""
        conditions = {key: value for key, value in self.settings.items() if key not in ("model", "seed")}
        return digest([self._training.get("recipe") or self.settings.get("model"), self.progress, conditions])

    @property
    def seeds(self) -> tuple[int, int]:
        """That of the training, and that of the sampling."""
        return self._training.get("seed", -1), self.settings.get("seed", -1)

    @cached_property
    def _training(self) -> JsonObject:
        """A run's own evaluation of format 1 does not say how it was trained, but its workdir does."""
        homes = (folder for folder in (self.folder, self.folder.parent) if folder.name == "eval")
        file = next((home.parent / "identity.json" for home in homes), None)
        if "recipe" in self.sources or not (file and file.exists()):
            return self.sources
        with expecting("a run's identity", file):
            return recipe_and_seed(read_json(file).get("settings", {}))

    @property
    def episodes(self) -> epath.Path:
        return self.folder / "episodes.jsonl"

    @cached_property
    def scores(self) -> dict[str, Scores]:
        """Each method's scores. A question is known by its id, text and answers, as files may share ids."""
        if not self.episodes.exists():
            raise UserError(f"{self.episodes} is missing, and paired differences need it")
        with expecting("an evaluation's episodes", self.episodes):
            return scores_by_method(
                record | {"id": repr((record["id"], record["question"], sorted(record["answers"])))}
                for record in read_lines(self.episodes)
            )
