"""One step of each phase of training: supervised on demonstrations, and GRPO-IR."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from srr1_jax.agents import Agent
from srr1_jax.agents.spans import check_documents_found
from srr1_jax.config import LossConfig, RolloutConfig, TrainConfig
from srr1_jax.episode import Episode, Question, Record
from srr1_jax.rollout.driver import Job
from srr1_jax.rollout.rollouts import Rollouts, RolloutStats
from srr1_jax.system.devices import rates_of
from srr1_jax.system.hosts import on_each_host, on_leader
from srr1_jax.system.interrupts import check_signals
from srr1_jax.training.batch import Batch
from srr1_jax.training.demonstrations import Demonstrations
from srr1_jax.training.loss import equal_rewards, group_advantages, kl_weights
from srr1_jax.training.metrics import episode_means
from srr1_jax.training.trainer import Trainer


class StepResult(NamedTuple):
    metrics: Record  # a line of `metrics.jsonl`
    episodes: list[Record]  # the lines of the step's file in `episodes/`
    summary: str  # for the terminal


def questions_at(
    questions: Sequence[Question], batch: int, seed: int, step: int, backwards: bool = False
) -> list[Question]:
    """A step's batch follows from its number alone, so resuming needs no state. An epoch's last is short."""
    epoch, index = divmod(step - 1, math.ceil(len(questions) / batch))
    order = np.random.RandomState([seed, epoch]).permutation(len(questions))[:: -1 if backwards else 1]
    return [questions[number] for number in order[index * batch : (index + 1) * batch]]


def check_all_hosts() -> None:
    on_each_host(check_signals)


@dataclass
class WarmStart:
    """Supervised learning: the update of RL, on demonstrations that all have an advantage of 1."""

    trainer: Trainer
    demonstrations: Demonstrations
    schedule: Callable[[int], float]  # a step's share of the peak learning rate
    batch: int
    seed: int
    # Its questions are those of RL. It then takes them backwards, or RL would begin on memorised ones.
    shares_questions: bool

    def step(self, step: int, set_status: Callable[[str], None]) -> StepResult:
        trainer, started, flops = self.trainer, time.perf_counter(), self.trainer.flops
        chosen = questions_at(
            self.demonstrations.questions, self.batch, self.seed, step, self.shares_questions
        )
        episodes, left_out = on_leader(lambda: self.demonstrations.batch(chosen, self.seed, step))
        batch = trainer.batch(episodes, [1.0] * len(episodes), temperature=1.0)
        rate = self.schedule(step) * trainer.optimiser.scale
        update = trainer.update([batch], rate, check_all_hosts)
        seconds, loss = time.perf_counter() - started, -update.get("logprob", math.nan)
        metrics = {
            "loss": loss,
            "left_out": left_out,
            "learning_rate": rate,
            "grad_norm": update["grad_norm"],
            "skipped": update["skipped"],
            "seconds": seconds,
            "mfu": _share_of_peak(trainer, trainer.flops - flops, seconds),
        }
        return StepResult(metrics, [], f"loss {loss:.3f}  {update['row_tokens'] / seconds:,.0f} tokens/s")


@dataclass
class GRPO:
    """Reinforcement learning. A group is the episodes that a step plays for one question."""

    trainer: Trainer
    rollouts: Rollouts
    agent: Agent
    questions: Sequence[Question]
    schedule: Callable[[int], float]  # a step's share of the peak learning rate
    train: TrainConfig
    loss: LossConfig
    sampling: RolloutConfig
    seed: int

    def step(self, step: int, set_status: Callable[[str], None]) -> StepResult:
        """Play and score a batch of groups, compare the rewards within each, and update the weights."""
        trainer, started, flops = self.trainer, time.perf_counter(), self.trainer.flops
        groups, records, stats = self.play(step, set_status)
        played = time.perf_counter()

        set_status("updating")
        rewards = [[record["reward"] for record in group] for group in records]
        advantages = [group_advantages(group, self.loss.scale_by_std) for group in rewards]
        are_equal, share = [equal_rewards(group) for group in rewards], self.schedule(step)
        batches = self.batches(step, groups, advantages, are_equal)
        scale = share * trainer.optimiser.scale  # for AdamW, this step's learning rate
        with jax.profiler.TraceAnnotation("update"):
            update = trainer.update(batches, scale, check_all_hosts)
        ended = time.perf_counter()

        lines = [
            record | {"step": step, "sample": sample, "advantage": float(advantages[index][sample])}
            for index, group in enumerate(records)
            for sample, record in enumerate(group)
        ]
        speed = (sum(line["sampled_tokens"] for line in lines) + stats.prefilled) / (ended - started)
        metrics = episode_means(lines) | {"equal_groups": float(np.mean(are_equal))} | update
        if trainer.optimiser.rate is not None:
            metrics["learning_rate"] = share * trainer.optimiser.rate
        metrics |= {
            "seconds": ended - started,
            "rollout_seconds": played - started,
            "update_seconds": ended - played,
            **stats.seconds,
            "sampled_tokens_max": max(line["sampled_tokens"] for line in lines),
            "tokens_per_second": speed,
            "mfu": _share_of_peak(trainer, stats.flops + trainer.flops - flops, ended - started),
        }
        summary = "reward {reward:.3f}  EM {em:.2f}  searches {searches:.2f}  gradient {grad_norm:.3g}"
        return StepResult(
            metrics, lines, f"{summary.format(**metrics)}  {speed:,.0f} tokens/s  MFU {metrics['mfu']:.0%}"
        )

    @partial(jax.profiler.annotate_function, name="rollouts")
    def play(
        self, step: int, set_status: Callable[[str], None]
    ) -> tuple[list[list[Episode]], list[list[Record]], RolloutStats]:
        """Each group's episodes and their scored records. A host plays its share, and gets everyone's."""
        questions = questions_at(self.questions, self.train.batch, self.seed, step)
        hosts, temperature, finished = jax.process_count(), self.sampling.temperature, 0
        placed = self.rollouts.place(self.trainer.weights)
        jobs = [
            [self.rollouts.job(self.agent, question, step, sample) for sample in range(self.train.group)]
            for question in questions[jax.process_index() :: hosts]
        ]

        def count_scored(_: Job) -> None:
            nonlocal finished
            finished += 1
            set_status(f"episodes {finished}/{len(jobs) * self.train.group}")

        def play_share() -> tuple[list, list, RolloutStats]:
            stats = self.rollouts.run(placed, jobs, temperature, self.sampling.top_p, on_scored=count_scored)
            groups = [[job.episode for job in group] for group in jobs]
            return groups, [[job.record(temperature) for job in group] for group in jobs], stats

        groups, records, each = zip(*on_each_host(play_share), strict=True)
        seconds = {name: max(host.seconds[name] for host in each) for name in each[0].seconds}
        stats = RolloutStats(sum(host.prefilled for host in each), sum(host.flops for host in each), seconds)
        order = [divmod(index, hosts) for index in range(len(questions))]
        return [groups[host][i] for i, host in order], [records[host][i] for i, host in order], stats

    def batches(
        self, step: int, groups: list[list[Episode]], advantages: list[np.ndarray], are_equal: list[bool]
    ) -> list[Batch]:
        """One for each of `train.updates`, with its share of the groups."""
        if self.loss.documents == "blocked":
            on_each_host(lambda: check_documents_found([episode for group in groups for episode in group]))
        kept = [index for index, equal in enumerate(are_equal) if not (equal and self.loss.skip_equal_groups)]
        in_kl = kl_weights(len(groups) * self.train.group, self.loss, self.seed, step).reshape(
            len(groups), -1
        )
        return [
            self.trainer.batch(
                [episode for index in part for episode in groups[index]],
                [advantage for index in part for advantage in advantages[index]],
                self.sampling.temperature,
                in_kl[part].ravel().tolist(),
            )
            for part in np.array_split(np.array(kept, int), self.train.updates)
            if len(part)
        ]


def _share_of_peak(trainer: Trainer, flops: float, seconds: float) -> float:
    peak = rates_of(jax.local_devices()[0], np.dtype(trainer.programs.sizes.dtype)).peak
    return flops / seconds / (trainer.programs.mesh.size * peak)
