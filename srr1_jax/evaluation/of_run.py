"""A run's own evaluations: of its validation questions as it trains, and of its start and its end."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

from etils import epath

from srr1_jax.data.sets import DataSet
from srr1_jax.episode import Record
from srr1_jax.evaluation.compare import join
from srr1_jax.evaluation.folder import publish
from srr1_jax.evaluation.measures import METRICS
from srr1_jax.evaluation.run import Evaluation
from srr1_jax.evaluation.saved import SavedEvaluation
from srr1_jax.evaluation.tables import format_table
from srr1_jax.model.architecture import Weights
from srr1_jax.run.checkpoint import BEST, RL, WARM_START, Checkpoint
from srr1_jax.run.components import Components
from srr1_jax.run.shared_workdir import SharedWorkdir
from srr1_jax.system.digests import digest
from srr1_jax.system.hosts import on_leader
from srr1_jax.system.progress import say
from srr1_jax.system.storage import write_json, write_text

BEFORE, AFTER = "before RL", "after RL"


class Validation:
    """`eval.every`: the curve on the validation questions, and the weights that do best on them.

    Each line of the curve names its `set`: the questions and conditions. Only scores on one set are compared.
    """

    def __init__(self, components: Components, data: Mapping[str, DataSet], workdir: SharedWorkdir) -> None:
        self._components, self._workdir = components, workdir
        self._evaluation = Evaluation(components, data, is_plain=True)
        self.description = self._evaluation.description
        self._set = digest({k: v for k, v in self._evaluation.conditions.items() if k != "token_ids"}, 8)

    def __call__(self, step: int, trained: Callable[[], Weights]) -> None:
        """If this step is due, evaluate its weights, and keep them if they beat those in `best/`."""
        every = self._components.config.eval.every
        if not every or step % every or step in self._scores():
            return
        line = self.evaluate(step, lambda: self._components.frozen | trained())
        best = self._workdir.latest(BEST)
        if not best or line["f1"] > self._scores()[best.run["step"]]:
            with closing(self._workdir.saver(BEST, "rl", keep=1)) as saver:
                saver.save(step, trained())
        self._workdir.log(line)

    def catch_up(self) -> None:
        """`best/` may have been scored on other questions, and a stop may have come before a validation."""
        best, latest = self._workdir.latest(BEST), self._workdir.latest(RL)
        if best and best.run["step"] not in self._scores():
            self._workdir.log(self.evaluate(best.run["step"], partial(self._components.weights, best)))
        if latest:
            self(latest.run["step"], partial(self._components.trained, latest))

    def evaluate(self, step: int, weights: Callable[[], Weights]) -> Record:
        # The run and a step name weights, since resuming sets later steps aside.
        model, path = digest([self._workdir.run_id, step]), self._workdir.path
        results = self._evaluation.run(
            lambda: self._components.rollouts.place(weights()),
            path / "validation" / f"rl-{step:06}-{digest([model, self._set], 6)}",
            model,
            {"weights": str(path), "phase": "rl", "step": step},
        )
        row = results["rows"][-1]  # the mean over the data sets, or the only one
        say(f"step {step}: held-out EM {row['em']:.1%}, F1 {row['f1']:.1%}")
        return {"phase": "eval", "step": step, "set": self._set} | {name: row[name] for name in METRICS}

    def _scores(self) -> dict[int, float]:
        """F1 by step, so far."""
        return {line["step"]: line["f1"] for line in self._workdir.metrics if line.get("set") == self._set}


def evaluate_run(evaluation: Evaluation, components: Components, workdir: SharedWorkdir) -> Record:
    """Evaluate the last checkpoint, as it was saved, into the workdir's `eval/`; then the start of RL."""

    def evaluate(checkpoint: Checkpoint | None, label: str = "") -> tuple[epath.Path, Record]:
        model = components.model.at(checkpoint)
        sources, identity = model.sources, model.identity
        say(f"Evaluating {sources['weights']}")
        # Named after its conditions too, since those may change when a run resumes.
        label = label or f"{sources['phase']}-{sources['step']:06}"
        folder = workdir.path / "eval" / f"{label}-{digest([identity, evaluation.conditions], 6)}"
        return folder, evaluation.run(
            lambda: components.rollouts.place(components.weights(checkpoint)), folder, identity, sources
        )

    config, last, warm = components.config, workdir.latest(RL), workdir.latest(WARM_START)
    folder, results = evaluate(last or warm)
    on_leader(lambda: publish(folder))
    if not (last and config.eval.before):
        return results
    if not warm and (config.warm_start.steps or not components.model.is_in_place()):
        say("The weights with which RL began are gone, so they are not evaluated.")
        return results
    before, _ = evaluate(warm, "before")
    return on_leader(lambda: _add_gain(results, folder, before))


def _add_gain(results: Record, folder: epath.Path, before: epath.Path) -> Record:
    """Add the rows from before RL, and the paired differences, to the results in `folder`."""
    both = [SavedEvaluation.read(f / "results.json", name) for f, name in ((before, BEFORE), (folder, AFTER))]
    rows = join(both).rows
    results = results | {
        "sources": results["sources"] | {"before": before.name},
        "before": both[0].rows,
        "gain": [row for row in rows if "versus" in row],
    }
    write_text(folder / "results.md", [results_table(results, "markdown"), "\n"])
    write_json(folder / "results.json", results)
    publish(folder)
    return results


def results_table(results: Record, style: str = "text") -> str:
    """A run's results, between those from before RL and the gain if it has them."""
    rows = results["rows"]
    if "gain" in results:
        rows = [*results["before"], *({"run": AFTER} | row for row in rows), *results["gain"]]
    return format_table(rows, style, results["notes"])
