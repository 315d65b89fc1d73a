"""An evaluation: every method on every data set, kept as it goes so that a killed one resumes."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import jax
import numpy as np
from etils import epath

from srr1_jax.agents import GroupReward
from srr1_jax.config import split_list
from srr1_jax.config.inputs import is_pooled, retriever_config
from srr1_jax.data.sets import DataSet
from srr1_jax.episode import Question, Record
from srr1_jax.evaluation.breakdown import parts_by_question
from srr1_jax.evaluation.folder import EvaluationFolder, Task
from srr1_jax.evaluation.measures import scores_by_method
from srr1_jax.evaluation.own_metrics import OwnMetrics
from srr1_jax.evaluation.statistics import MEAN, summarise
from srr1_jax.evaluation.tables import FOOTNOTE, format_table, limit_notes
from srr1_jax.model.architecture import Weights
from srr1_jax.rollout.driver import Job
from srr1_jax.run.components import Components
from srr1_jax.run.identity import evaluation_conditions
from srr1_jax.system.hosts import on_each_host, on_leader
from srr1_jax.system.progress import Progress
from srr1_jax.system.storage import check_shared, write_json, write_lines, write_text

FORMAT = 2  # 2 takes identities from what was loaded, and adds phases, steps, counts and notes
SECONDS_BETWEEN_SAVES = 10
NO_GROUPS = "Reward is not the group reward that training uses, since each episode here is scored alone"
POOLED = "The corpus is pooled from the questions' own paragraphs, and is far easier to search than Wikipedia"


class Evaluation:
    """Methods and questions, ready for any weights."""

    def __init__(self, components: Components, data: Mapping[str, DataSet], is_plain: bool = False) -> None:
        """A plain evaluation plays only the run's own method, and has no further rows or columns."""
        self._components, self._config, self._data = components, components.config, data
        settings = (
            replace(self._config.eval, methods="", by="", metrics="") if is_plain else self._config.eval
        )
        methods = list(dict.fromkeys(split_list(settings.methods) or [self._config.method]))
        samples = {name: _sample(each.questions, settings.limit) for name, each in data.items()}
        self.tasks = {
            (method, name, question.id, sample): question
            for method in methods
            for name, questions in samples.items()
            for question in questions
            for sample in range(settings.samples)
        }
        self._parts = parts_by_question(samples, split_list(settings.by))
        self._metrics = OwnMetrics(split_list(settings.metrics), components.registry, components.rewards)
        self.conditions = on_leader(lambda: evaluation_conditions(components, methods, samples))
        self._agents = {name: components.agents[name].alone() for name in methods}
        self.description = ", ".join(
            f"{len(samples[name]):,} of the {len(each.questions):,} questions in {each.source}"
            for name, each in data.items()
        )

    def run(
        self,
        place: Callable[[], list[Weights]],
        output: epath.Path,
        model: str,
        sources: Record,
        notes: Sequence[str] = (),
    ) -> Record:
        """Play what `output` lacks, and write the results there. Every host calls this together.

        `model` is the identity of the weights, and `sources` says where they are from. `place` gives them to
        the samplers, and is called only if there is something to play.
        """
        settings = {"model": model} | self.conditions
        folder = EvaluationFolder(output, settings)
        on_leader(folder.check)
        done = on_leader(lambda: set(folder.episodes()))
        if missing := [task for task in self.tasks if task not in done]:
            placed = place()  # first, so that weights that do not load leave the folder free
            on_each_host(partial(check_shared, output / "settings.json", on_leader(folder.claim)))
            share = missing[jax.process_index() :: jax.process_count()]
            on_each_host(lambda: self._play(placed, share, folder))
        return on_leader(lambda: self._finish(folder, settings, sources, notes))

    def _play(self, placed: list[Weights], tasks: Sequence[Task], folder: EvaluationFolder) -> None:
        rollouts, agents, settings = self._components.rollouts, self._agents, self._config.eval
        jobs = {rollouts.job(agents[task[0]], self.tasks[task], sample=task[3]): task for task in tasks}
        groups = [list(samples) for _, samples in groupby(jobs, lambda job: jobs[job][:3])]
        finished, saved_at = 0, time.monotonic()
        unsaved: list[Record] = []

        def save() -> None:
            nonlocal unsaved, saved_at
            if unsaved:
                folder.add(unsaved)
            unsaved, saved_at = [], time.monotonic()

        def scored(job: Job) -> None:
            nonlocal finished
            _, dataset, _, sample = jobs[job]
            labels = {"dataset": dataset} | ({"sample": sample} if settings.samples > 1 else {})
            unsaved.append(job.record(settings.temperature) | labels)
            job.episode.turns.clear()  # whole dev sets' contexts would fill the host's memory
            finished += 1
            progress.update(finished, job.episode.method)
            if time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                save()

        try:
            with Progress("evaluating", len(jobs)) as progress:
                rollouts.run(placed, groups, settings.temperature, settings.top_p, on_scored=scored)
        finally:
            save()

    def _finish(
        self,
        folder: EvaluationFolder,
        settings: Record,
        sources: Record,
        notes: Sequence[str],
    ) -> Record:
        records, pooled = self._records(folder), is_pooled(self._config)
        write_lines(folder.path / "episodes.jsonl", records)
        rows = [
            {"method": method, "phase": sources["phase"], "step": sources["step"]} | row
            for method, scores in scores_by_method(records).items()
            for row in summarise(scores)
        ]
        cut = Counter(
            (record["method"], *part)
            for record in records
            if "truncated" in record
            for part in {(MEAN, ""), *((record["dataset"], by) for by in ("", *record.get("by", ())))}
        )
        for row in rows:
            row["cut_off"] = cut[row["method"], row["dataset"], row.get("by", "")]
        notes = [*limit_notes(records), *[POOLED] * pooled, *notes]
        if any(isinstance(self._components.agents[name].reward, GroupReward) for name in self._agents):
            notes.append(NO_GROUPS)
        inputs = {
            "corpus": retriever_config(self._config).corpus,
            "pooled": pooled,
            "data": {name: each.source for name, each in self._data.items()},
        }
        results = {
            "format": FORMAT,
            "sources": dict(sources) | inputs,
            "settings": settings,
            "metric_rule": FOOTNOTE,
            "notes": notes,
            "rows": rows,
        }
        write_text(folder.path / "results.md", [format_table(rows, "markdown", notes), "\n"])
        write_json(folder.path / "results.json", results)
        (folder.path / "unfinished").rmtree(missing_ok=True)
        return results

    def _records(self, folder: EvaluationFolder) -> list[Record]:
        """The episodes with their parts and the user's metrics, which may change without playing again."""
        saved, code = folder.episodes(), self._metrics.identity
        records = [saved[task] for task in self.tasks]
        for record in records:
            record.pop("by", None)
            if parts := self._parts.get((record["dataset"], record["id"])):
                record["by"] = parts
        # A metric may be a judge that costs money, so its values stay until other code replaces them.
        if code and any(record.get("measured_by") != code for record in records):
            for record, values in zip(
                records, self._metrics.measure(records, self.tasks.values()), strict=True
            ):
                record |= {"metrics": values, "measured_by": code}
        return records


def _sample(questions: Sequence[Question], limit: int | None) -> list[Question]:
    """The same for every run, so that runs pair up; spread out, since dev sets are often sorted by kind."""
    chosen = np.random.RandomState(0).permutation(len(questions))[:limit]
    return [questions[index] for index in sorted(chosen)]
