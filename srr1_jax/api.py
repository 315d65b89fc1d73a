"""The Python interface.

A `config` is a file, a preset's name or a nested mapping, and overrides use dotted names. Where the command
line takes a name, these functions take an object too, and where it takes commas, a list.
"""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import optax

from srr1_jax.agents import GroupReward, Method
from srr1_jax.agents.environment import Reward
from srr1_jax.config import flatten, load_config
from srr1_jax.config.fields import Settings
from srr1_jax.config.loading import ConfigSource, changed
from srr1_jax.errors import UserError
from srr1_jax.evaluation.of_policy import evaluate_policy
from srr1_jax.evaluation.of_run import Validation, evaluate_run
from srr1_jax.evaluation.run import Evaluation
from srr1_jax.policy import Policy
from srr1_jax.run.checkpoint import Checkpoint
from srr1_jax.run.components import Components
from srr1_jax.run.exported import export_config, is_export
from srr1_jax.run.inherited import check_effect_on_answers, checkpoint_config
from srr1_jax.run.opening import say_inputs
from srr1_jax.run.registry import Registry
from srr1_jax.run.shared_workdir import SharedWorkdir
from srr1_jax.system.interrupts import deferred_signals
from srr1_jax.training.loop import TrainingLoop
from srr1_jax.training.setup import Setup


def train(
    config: ConfigSource,
    overrides: Mapping[str, object] = {},
    *,
    method: Method | str | None = None,
    reward: Reward | GroupReward | str | None = None,
    retriever: object = None,
    optimiser: optax.GradientTransformation
    | Callable[[float], optax.GradientTransformation]
    | str
    | None = None,
) -> dict[str, Any] | None:
    """Train or resume. Returns the final evaluation's results, if `data.eval` names any questions."""
    registry = Registry()
    settings = load_config(config, _named(registry, overrides, method, reward, retriever, optimiser))
    deadline = time.monotonic() + 60 * (settings.train.max_minutes or math.inf)
    with ExitStack() as cleanup:
        setup = Setup(settings, registry, cleanup)
        components, questions = setup.components, setup.questions
        workdir = SharedWorkdir(components, setup.record, cleanup)
        final = Evaluation(components, questions.results)
        validation = Validation(components, questions.validation, workdir)
        validating = {"Validating on": validation.description} if questions.validation else {}
        evaluating = {"Evaluating on": final.description or "nothing, since data.eval is empty"}
        say_inputs(components, setup.description | validating | evaluating)
        with deferred_signals(deadline):
            loop = TrainingLoop(setup, workdir)
            if questions.validation:
                validation.catch_up()
            loop.run(validation)
            return evaluate_run(final, components, workdir) if final.tasks else None


class LoadedPolicy(Policy):
    """A policy that answers questions, and can be evaluated."""

    def evaluate(self, output: str) -> dict[str, Any]:
        """Write `results.json` and `episodes.jsonl` to `output`, and return the former."""
        return evaluate_policy(self, output)


def load(
    checkpoint: str | os.PathLike[str] | None = None,
    config: ConfigSource = None,
    overrides: Mapping[str, object] = {},
    *,
    method: Method | str | None = None,
    reward: Reward | GroupReward | str | None = None,
    retriever: object = None,
    patient: bool = True,
) -> LoadedPolicy:
    """A checkpoint, an export or, without either, the model that the config names.

    Unless it is `patient` or the overrides set `retriever.retries`, a failed search is not tried again.
    """
    registry, found = Registry(), None
    overrides = _named(registry, overrides, method, reward, retriever)
    if checkpoint is None:
        settings = load_config(config, overrides)
    elif is_export(str(checkpoint)):
        settings = export_config(str(checkpoint), config, overrides)
    else:
        settings = checkpoint_config(found := Checkpoint.find(str(checkpoint)), config, overrides)
    check_effect_on_answers(settings, overrides, bool(found))
    if not patient and "retriever.retries" not in overrides:
        settings = changed(settings, {"retriever.retries": 0})
    return LoadedPolicy(Components(settings, registry, found))


def _named(registry: Registry, overrides: Settings, *objects: object) -> dict[str, Any]:
    """The overrides, with each object under the name that `registry` gives it."""
    named = flatten(overrides)
    for key, value in zip(
        ("method", "reward.function", "retriever.backend", "train.optimiser"), objects, strict=False
    ):
        if value is not None and named.get(key):
            raise UserError(f"{key} is given both as an argument and as an override; leave one out")
        if (value := named.get(key) if value is None else value) is not None:
            named[key] = registry.add(value)
    for key in ("eval.methods", "eval.metrics"):
        if isinstance(listed := named.get(key), list | tuple):
            named[key] = [registry.add(each) for each in listed]
    return named
