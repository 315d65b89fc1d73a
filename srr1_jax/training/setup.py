"""All that a run reads before it trains. Everything that can be wrong is looked at here."""

from contextlib import ExitStack, closing

from srr1_jax.config import Config
from srr1_jax.config.inputs import is_pooled, retriever_config
from srr1_jax.episode import Record
from srr1_jax.errors import UserError
from srr1_jax.run.components import Components
from srr1_jax.run.coverage import coverage, is_worth_checking
from srr1_jax.run.identity import differing, run_identity
from srr1_jax.run.object_identity import UNNAMED
from srr1_jax.run.registry import Registry
from srr1_jax.run.resuming import begun, with_revision
from srr1_jax.system.digests import digest
from srr1_jax.system.hosts import on_each_host, on_leader
from srr1_jax.system.storage import FORMAT, locate
from srr1_jax.training import format_1
from srr1_jax.training.demonstrations import Demonstrations
from srr1_jax.training.optimiser import Optimiser
from srr1_jax.training.questions import RunQuestions


class Setup:
    def __init__(self, config: Config, registry: Registry, cleanup: ExitStack) -> None:
        """The quickest checks come first, and no weights load."""
        path = locate(config.workdir)
        saved = begun(path)
        self._model_as_named = saved.get("model_as_named", config.model.path)
        config, files = with_revision(config, saved), None
        if "format_1" in saved:
            config, files = format_1.as_begun(config, path, saved["format_1"]), format_1.model_files(path)
        if not (registry.method(config.method).reward or config.reward.function):
            raise UserError(
                f"method {config.method} has no reward to train on; use `eval`, or set reward.function"
            )
        own_optimiser = config.train.optimiser and registry.load(config.train.optimiser, "train.optimiser")
        self.questions = RunQuestions.of(config.data, config.warm_start, config.eval, saved.get("held_out"))
        self.components = Components(config, registry, training=True, files=files)
        cleanup.enter_context(closing(self.components))

        # The lines with which the run begins.
        self.description = {"Training on": f"{len(self.questions.train):,} questions of {config.data.train}"}
        if not saved and is_worth_checking(config):
            self.description["Answers"] = on_leader(self._coverage)
        self.demonstrations = self._demonstrations(is_new=not saved)
        if config.train.optimiser:
            self.optimiser = Optimiser.own(config.train, own_optimiser, self.components.runtime.trained())
            rate = "its own rate" if self.optimiser.rate is None else "train.learning_rate"
            self.description["Optimiser"] = f"{config.train.optimiser}, at {rate}"
        else:
            self.optimiser = Optimiser.adamw(config.train, config.train.learning_rate)
        self.record = self._record(saved)

    def _coverage(self) -> str:
        loaded = self.components
        return coverage(self.questions.train, loaded.retriever, loaded.config, loaded.runtime.tokenizer)

    def _demonstrations(self, is_new: bool) -> Demonstrations | None:
        components, config = self.components, self.components.config
        self.description["Warm start"] = "none"
        if not config.warm_start.steps:
            return None
        demonstrations = Demonstrations(
            components.agent,
            self.questions.warm_start,
            components.runtime.tokenizer,
            components.search,
            components.tools,
        )
        counts = f": {on_leader(demonstrations.survey)}" if is_new else ""
        if self.questions.solved_tests:
            counts += (
                f"; {self.questions.solved_tests:,} left out since the run is evaluated on their questions"
            )
        source = config.warm_start.data or config.data.train
        self.description["Warm start"] = f"{config.warm_start.steps} steps, from {source}{counts}"
        return demonstrations

    def _record(self, saved: Record) -> Record:
        """What `identity.json` is to hold."""
        components, config, questions = self.components, self.components.config, self.questions
        settings = run_identity(components, questions.read, questions.warm_read)
        # An object may rightly differ between hosts, in the address of a local server for one.
        named = {key: value for key, value in settings.items() if not str(value).startswith(UNNAMED)}
        if names := {name for theirs in on_each_host(lambda: named) for name in differing(named, theirs)}:
            raise UserError(
                f"the hosts differ in {', '.join(sorted(names))}; give each the same files and flags"
            )
        settings = on_leader(lambda: settings)
        record = {
            "format": FORMAT,
            "settings": settings,
            "model": components.model.base,
            "model_as_named": self._model_as_named,
            "held_out": questions.held_out_count,
            "dashboard": saved.get("dashboard") or digest([settings, str(locate(config.workdir))]),
            "pooled": retriever_config(config).corpus if is_pooled(config) else "",
            "server": components.corpus_identity if config.retriever.backend == "http" else None,
        }
        if "settings" in saved and "format_1" in saved:
            record["format_1"] = saved["format_1"]
        elif "format_1" in saved:
            positions = components.runtime.architecture.positions
            record["format_1"] = format_1.identity(config, settings, saved["format_1"], positions)
        return record
