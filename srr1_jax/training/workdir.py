"""A run's folder: who may write to it, and its logs."""

import dataclasses
import math
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import filelock

from srr1_jax.agents import code_identity
from srr1_jax.config import Config, flatten, split_list
from srr1_jax.config.inputs import retriever_config
from srr1_jax.data import fingerprint
from srr1_jax.errors import UserError
from srr1_jax.evaluation.run import digest
from srr1_jax.model.folder import weights_fingerprint
from srr1_jax.progress import say
from srr1_jax.retrieval import corpus_identity
from srr1_jax.storage import (
    FORMAT,
    check_format,
    is_remote,
    locate,
    read_json,
    read_lines,
    write_json,
    write_lines,
    write_text,
)
from srr1_jax.training.dashboards import Dashboards

KL_SHARE = "loss.kl_share"
MAY_CHANGE = (
    *("workdir", "data.eval", "eval.", "checkpoint.", "mesh.", "log.", "model.dtype", "model.kernels"),
    *(
        "train.steps",
        "train.epochs",
        "train.max_minutes",
        "train.patience",
        "train.row_tokens",
        "train.remat",
    ),
    *("rollout.slots", "rollout.cache_tokens", "rollout.tensor"),
    *(
        "retriever.url",
        "retriever.ca_certs",
        "retriever.timeout",
        "retriever.retries",
        "retriever.cache_size",
    ),
)


def run_identity(config: Config, prompt: str) -> dict[str, Any]:
    """The settings that make a run what it is. Files count by their content, not by their path."""
    settings = {k: v for k, v in flatten(dataclasses.asdict(config)).items() if not k.startswith(MAY_CHANGE)}
    del settings[KL_SHARE]
    if config.loss.kl_sample < 1:  # so that a run with the whole term keeps the identity it had in format 1
        settings[KL_SHARE] = config.loss.kl_sample
    data = {
        key: [fingerprint(s) for s in split_list(settings[key])] for key in ("data.train", "warm_start.data")
    }
    return (
        settings
        | data
        | {
            "model.path": weights_fingerprint(config.model.path),
            "retriever.corpus": corpus_identity(retriever_config(config)),
            "method": code_identity(config.method),
            "reward.function": code_identity(config.reward.function),
            "agent.prompt_file": digest(prompt),
        }
    )


def as_begun(config: Config) -> Config:
    """A run that began in format 1 keeps two defaults that have changed since, so its command resumes it."""
    path = locate(config.workdir)
    if _first_format(path) > 1:
        return config
    turn_tokens = read_json(path / "identity.json")["settings"].get("agent.turn_tokens")
    if (turn_tokens, config.agent.turn_tokens) == (8192, 1024):  # the paper's presets, then and now
        say("This run keeps the agent.turn_tokens with which it began, 8192.")
        config = dataclasses.replace(config, agent=dataclasses.replace(config.agent, turn_tokens=8192))
    return dataclasses.replace(
        config, loss=dataclasses.replace(config.loss, kl_share=config.loss.kl_share or 1.0)
    )


def _first_format(path: Any) -> int:
    if not ((path / "identity.json").exists() and _has_begun(path)):
        return FORMAT
    saved = read_json(path / "identity.json")
    return saved.get("first_format", saved["format"])


def _has_begun(path: Any) -> bool:
    return any(read_lines(path / "metrics.jsonl")) or any(path.glob("*/*/run"))


class Workdir:
    """Held by the first host, for as long as the run lasts."""

    def __init__(self, config: Config, identity: dict[str, Any], cleanup: ExitStack) -> None:
        self.path, self._owner = locate(config.workdir), uuid.uuid4().hex
        self.path.mkdir(parents=True, exist_ok=True)
        if not is_remote(self.path):
            try:  # the system releases this lock however the process ends
                cleanup.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
            except filelock.Timeout:
                raise UserError(
                    f"another run is using {self.path}; stop it, or choose another workdir"
                ) from None
        self.metrics = list(read_lines(self.path / "metrics.jsonl"))
        self._check(identity, derived_corpus=not config.retriever.corpus)
        write_text(self.path / ".owner", [self._owner])
        write_json(
            self.path / "identity.json",
            {"format": FORMAT, "first_format": _first_format(self.path), "settings": identity},
        )
        write_json(self.path / "config.json", dataclasses.asdict(config))
        self._dashboards = Dashboards(config, self.path, digest([identity, str(self.path)]), cleanup)

    def rewind(self, warm_start_step: int, rl_step: int) -> list[dict[str, Any]]:
        """Set aside, in `abandoned/`, what was written after the checkpoint. Those steps are taken again."""
        last = {"warm_start": warm_start_step, "rl": rl_step, "eval": rl_step}
        kept = [line for line in self.metrics if line["step"] <= last[line["phase"]]]
        aside = self.path / "abandoned" / f"{time.strftime('%Y%m%d-%H%M%S')}-{self._owner[:4]}"
        if kept != self.metrics:
            write_lines(aside / "metrics.jsonl", self.metrics)
        for pattern in ("episodes/step-*.jsonl", "eval/rl-*", "best/*"):
            for path in list(self.path.glob(pattern)):
                if (step := re.search(r"\d+", path.name)) and int(step[0]) > rl_step:
                    (aside / path.parent.name).mkdir(parents=True, exist_ok=True)
                    path.rename(aside / path.parent.name / path.name)
        self.metrics = kept
        write_lines(self.path / "metrics.jsonl", kept)
        self._dashboards.to_tensorboard(self.metrics)
        return self.metrics

    def log(self, line: dict[str, Any], episodes: Sequence[dict[str, Any]] = ()) -> list[dict[str, Any]]:
        """Returns all lines so far."""
        # A bucket has no locks. There, the later of two runs takes over and the earlier stops.
        if (self.path / ".owner").read_text() != self._owner:
            raise TakenOver(f"another run has taken over {self.path}")
        line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        if episodes:
            write_lines(self.path / "episodes" / f"step-{line['step']:06}.jsonl", episodes)
        self.metrics.append(line)
        write_lines(self.path / "metrics.jsonl", self.metrics)  # a bucket cannot append
        self._dashboards.log(line)
        return self.metrics

    def _check(self, identity: dict[str, Any], derived_corpus: bool) -> None:
        if not (self.path / "identity.json").exists():
            ours = (
                "config.json",
                "metrics.jsonl",
                "checkpoints",
                "warm_start",
                "best",
                "episodes",
                "eval",
                "tensorboard",
            )
            if taken := [name for name in ours if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} is not a run's folder, yet holds {taken[0]}; choose another workdir"
                )
            return
        saved = read_json(self.path / "identity.json")
        check_format(self.path, saved["format"])
        before, identity = ({KL_SHARE: 1.0} | each for each in (saved["settings"], identity))
        changed = [key for key, value in before.items() if identity.get(key, value) != value]
        if derived_corpus and changed == ["retriever.corpus"]:
            changed = ["corpus (with retriever.corpus empty, the paragraphs of data.train and data.eval)"]
        if changed and _has_begun(self.path):
            raise UserError(
                f"{self.path} holds a run with another {', '.join(changed)}; "
                "its config.json has the settings that resume it, or choose another workdir"
            )


class TakenOver(UserError):
    """The workdir is no longer ours, so nothing more may be saved in it."""
