"""The loop over steps: resume or start, the warm start, GRPO-IR, and checkpoints on the way."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial

import jax

from srr1_jax.errors import UserError
from srr1_jax.model.architecture import Weights
from srr1_jax.run.checkpoint import RL, WARM_START
from srr1_jax.run.host_needs import check_disk
from srr1_jax.run.shared_workdir import SharedWorkdir
from srr1_jax.run.workdir import TakenOver
from srr1_jax.system.hosts import SHARED_FAILURES, on_each_host, on_leader
from srr1_jax.system.progress import Progress, say
from srr1_jax.training.health import check_health
from srr1_jax.training.optimiser import Optimiser, rate_schedule
from srr1_jax.training.phases import GRPO, WarmStart, check_all_hosts
from srr1_jax.training.profiling import traced
from srr1_jax.training.setup import Setup
from srr1_jax.training.trainer import Trainer

# Takes the number of RL steps that are done, and a function that gives the trained weights.
Validate = Callable[[int, Callable[[], Weights]], None]


class TrainingLoop:
    """Making one takes the workdir back to its last checkpoint."""

    def __init__(self, setup: Setup, workdir: SharedWorkdir) -> None:
        self._setup, self._workdir, self._config = setup, workdir, setup.components.config
        self._warm, self._rl = workdir.latest(WARM_START), workdir.latest(RL)
        warm_saved, self._rl_done = (each.run["step"] if each else 0 for each in (self._warm, self._rl))
        self._warm_done = self._config.warm_start.steps if self._rl else warm_saved
        workdir.rewind(self._warm_done, self._rl_done)

    def run(self, validate: Validate) -> None:
        """Take the steps that remain: those of `WarmStart.step`, and then those of `GRPO.step`."""
        config, setup, components = self._config, self._setup, self._setup.components
        warm_steps, steps = config.warm_start.steps, config.train.total_steps(len(setup.questions.train))
        if self._warm_done == warm_steps and self._rl_done >= steps:
            say(f"{self._workdir.path} has already taken its {steps} steps; raise train.steps to go on.")
            return
        model = components.runtime.architecture
        on_leader(lambda: check_disk(config, model, self._warm_done, self._rl_done, steps))

        trainer = self._load_trainer()
        if setup.demonstrations and self._warm_done < warm_steps:
            trainer.begin(Optimiser.adamw(config.train, config.warm_start.learning_rate), self._warm)
            warm_start = WarmStart(
                trainer,
                setup.demonstrations,
                schedule=rate_schedule(config.warm_start.schedule, warm_steps),
                batch=config.warm_start.batch,
                seed=config.seed,
                shares_questions=config.warm_start.data in ("", config.data.train),
            )
            self._take_steps(warm_start, self._warm_done, warm_steps, lambda *_: None)

        trainer.begin(setup.optimiser, self._rl)
        if config.loss.beta and self._rl_done < steps:
            self._set_reference(trainer)
        grpo = GRPO(
            trainer,
            components.rollouts,
            components.agent,
            questions=setup.questions.train,
            schedule=rate_schedule(config.train.schedule, steps, config.train.warmup_steps),
            train=config.train,
            loss=config.loss,
            sampling=config.rollout,
            seed=config.seed,
        )
        self._take_steps(grpo, self._rl_done, steps, validate)

    def _load_trainer(self) -> Trainer:
        components, checkpoint = self._setup.components, self._rl or self._warm
        runtime, sizes = components.runtime, components.runtime.sizes
        if checkpoint:
            say(f"Resuming from {checkpoint.path}")
        say(
            f"Mesh {' x '.join(map(str, runtime.mesh.devices.shape))} ({runtime.platform.name}, "
            f"{sizes.dtype}, {runtime.platform.kernels} attention), {sizes.slots} slots, "
            f"rows of {sizes.row_tokens} tokens"
        )
        frozen, max_tokens = components.frozen, self._config.agent.max_tokens
        return Trainer(runtime, self._config.loss, max_tokens, components.trained(checkpoint), frozen)

    def _set_reference(self, trainer: Trainer) -> None:
        """The KL term measures from the weights with which RL began."""
        components = self._setup.components
        if not self._rl:
            trainer.fix_reference()
        elif self._config.warm_start.steps and not self._warm:
            folder = self._workdir.path / WARM_START
            raise UserError(f"{folder} held the KL reference, and is gone; put it back to resume")
        else:
            trainer.reference = components.trained(self._warm, components.runtime.sizes.dtype)

    def _take_steps(self, phase: WarmStart | GRPO, done: int, steps: int, validate: Validate) -> None:
        """Go from step `done` to `steps`. Whatever stops that, the last whole step is saved if it can be."""
        config, workdir, trainer, is_rl = self._config, self._workdir, phase.trainer, isinstance(phase, GRPO)
        name, label = ("rl", "step") if is_rl else ("warm_start", "warm start")
        first, saved_at, changes = done, time.monotonic(), trainer.changes
        saver = workdir.saver(RL if is_rl else WARM_START, name, config.checkpoint.keep if is_rl else 1)
        # An evaluated step is saved, so that no evaluation describes weights that a kill could lose.
        periods = [every for every in (config.checkpoint.every, config.eval.every) if every and is_rl]

        def save() -> None:
            nonlocal saved_at
            finished_warm_start = not is_rl and done == steps  # only its weights are needed again
            state = None if finished_warm_start else trainer.optimiser.to_saved(trainer.state)
            saver.save(done, trainer.trained, state)
            saved_at = time.monotonic()

        def is_due() -> bool:
            overdue = time.monotonic() - saved_at > 60 * config.checkpoint.minutes
            return done == steps or overdue or any(done % every == 0 for every in periods)

        with closing(saver), Progress(label, steps, done) as progress:
            try:
                while done < steps:
                    check_all_hosts()
                    on_each_host(saver.check)
                    validate(done, lambda: trainer.trained)
                    is_profiled = is_rl and done + 1 == config.log.profile_step
                    with traced(workdir.path) if is_profiled else nullcontext():
                        metrics, episodes, summary = phase.step(done + 1, partial(progress.update, done))
                    done, changes = done + 1, trainer.changes
                    workdir.log({"phase": name, "step": done} | metrics, episodes)
                    summary += "  (not finite: skipped)" * bool(metrics["skipped"])
                    progress.update(done, summary, keep=True)
                    lines = [line for line in workdir.metrics if line["phase"] == name]
                    check_health(lines, config.train.patience, config.warm_start.steps > 0)
                    if on_leader(is_due):
                        save()
                validate(done, lambda: trainer.trained)
            except Exception as error:
                together = isinstance(error, SHARED_FAILURES) or jax.process_count() == 1
                is_whole = trainer.changes == changes  # no update had begun
                if done > first and is_whole and together and not isinstance(error, TakenOver):
                    say(f"Saving {label} {done}.")
                    save()
                raise
