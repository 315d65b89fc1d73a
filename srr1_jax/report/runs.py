"""What a workdir, or an evaluation's folder, holds so far."""

import math
from dataclasses import dataclass
from typing import Self

from etils import epath

from srr1_jax.config import flatten
from srr1_jax.config.values import without_secrets
from srr1_jax.episode import Record
from srr1_jax.errors import UserError, expecting
from srr1_jax.evaluation.saved import SavedEvaluation
from srr1_jax.system.storage import read_json, read_lines

CONFIG_NAMES = {  # of what an evaluation records
    "seed": "seed",
    "weights": "model.path",
    "dtype": "model.dtype",
    "corpus": "retriever.corpus",
    "top_k": "retriever.top_k",
    "limits": "agent",
    "reward": "reward",
    "options": "options",
    **{key: f"eval.{key}" for key in ("limit", "samples", "temperature", "top_p")},
}


@dataclass(frozen=True)
class SavedRun:
    name: str
    folder: epath.Path
    settings: Record  # flat, under the config's names
    metrics: dict[str, dict[int, Record]]  # phase -> step -> line
    evaluation: SavedEvaluation | None

    @classmethod
    def read(cls, folder: epath.Path, name: str) -> Self:
        evaluation, config = SavedEvaluation.find(folder, name), folder / "config.json"
        metrics: dict[str, dict[int, Record]] = {}
        with expecting("a run's metrics", folder / "metrics.jsonl"):
            lines = list(read_lines(folder / "metrics.jsonl"))
            sets = [None] + [line.get("set") for line in lines if line["phase"] == "eval"]
            for line in lines:
                if line["phase"] != "eval" or line.get("set") == sets[-1]:  # a curve is on one set
                    metrics.setdefault(line["phase"], {})[int(line["step"])] = line
        if config.exists():
            with expecting("a run's config", config):
                settings = without_secrets(flatten(read_json(config)))
                if "method" not in settings:  # a model's folder has a config.json too
                    raise KeyError("method")
        elif evaluation:
            settings = evaluation_settings(evaluation)
        else:
            raise UserError(f"{folder} is neither a workdir nor the folder of a finished evaluation")
        return cls(name, folder, settings, metrics, evaluation)

    def points(self, phase: str, metric: str) -> list[tuple[int, float]]:
        """A skipped update logs null, and a method logs only the parts that its reward has."""
        values = ((step, line.get(metric)) for step, line in sorted(self.metrics.get(phase, {}).items()))
        return [(step, v) for step, v in values if isinstance(v, int | float) and math.isfinite(v)]

    @property
    def is_workdir(self) -> bool:
        return "method" in self.settings

    @property
    def progress(self) -> str:
        if not self.is_workdir:
            return "Evaluation only"
        stages = []
        for phase, label, setting in (
            ("warm_start", "Warm start", "warm_start.steps"),
            ("rl", "RL", "train.steps"),
        ):
            if steps := self.metrics.get(phase):
                planned = self.settings.get(setting)
                stages.append(f"{label} step {max(steps)}" + (f" of {planned}" if planned else ""))
        return " · ".join(stages) or "No step yet"


def evaluation_settings(evaluation: SavedEvaluation) -> Record:
    """What an evaluation recorded, under the config's names."""
    sources = {key: evaluation.sources.get(key) for key in ("weights", "corpus")}
    recorded = {"samples": 1} | evaluation.settings | sources
    return flatten({name: recorded[key] for key, name in CONFIG_NAMES.items() if key in recorded})
