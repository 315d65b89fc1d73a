"""A model ready to answer: a checkpoint, or the untrained one that a config names."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self
from urllib.parse import urlsplit

from srr1_jax.agents import METHODS, find_method, read_prompt
from srr1_jax.checkpoint import Checkpoint
from srr1_jax.config import Config, load_config, split_list
from srr1_jax.data.limits import QUESTION_CHARACTERS
from srr1_jax.episode import Episode, Question
from srr1_jax.errors import UserError
from srr1_jax.evaluation.run import Evaluation, digest
from srr1_jax.model.architecture import Weights
from srr1_jax.model.folder import ModelFiles, weights_fingerprint
from srr1_jax.model.weights import load_weights
from srr1_jax.rollout.rollouts import Rollouts
from srr1_jax.runtime import Runtime, start_retriever
from srr1_jax.storage import locate

# A checkpoint's choices for the machine that trained it, and code that it names, are not carried over.
NOT_INHERITED = (
    "mesh.",
    "model.kernels",
    "rollout.slots",
    "rollout.cache_tokens",
    "rollout.tensor",
    "reward.function",
    "eval.methods",
)


def checkpoint_config(
    checkpoint: Checkpoint, source: Any = None, overrides: Mapping[str, Any] = {}
) -> Config:
    """The checkpoint's settings, or those of `source` with its model and prompt; then the overrides."""
    saved = checkpoint.run["config"]
    if source is not None:
        model = {key: saved[key] for key in ("model.path", "model.lora_rank", "model.lora_alpha")}
        if load_config(source, overrides).method == saved["method"]:
            model["agent.prompt_file"] = saved["agent.prompt_file"]
        return load_config(source, model | dict(overrides))
    settings = {key: value for key, value in saved.items() if not key.startswith(NOT_INHERITED)}
    if saved["method"] not in METHODS and "method" not in overrides:
        raise UserError(
            f"the checkpoint's method is code; to import it, pass --config.method={saved['method']}"
        )
    config = load_config(settings, overrides)
    has_secret = any(os.environ.get(f"SRR1_SEARCH_{name}") for name in ("API_KEY", "PASSWORD"))
    elsewhere = urlsplit(config.retriever.url).hostname not in ("127.0.0.1", "localhost", "::1")
    if (
        has_secret
        and elsewhere
        and config.retriever.backend != "embedded"
        and "retriever.url" not in overrides
    ):
        raise UserError(
            f"to send your credentials to the checkpoint's server, "
            f"pass --config.retriever.url={config.retriever.url}"
        )
    return config


def model_identity(run_identity: dict[str, Any], phase: str, step: int) -> str:
    return f"run {digest(run_identity)}, {phase} step {step}"


class Policy:
    """Checks everything when made; the weights load on first use."""

    def __init__(self, config: Config, checkpoint: Checkpoint | None = None) -> None:
        self.config, self._checkpoint = config, checkpoint
        self.method = find_method(config.method)
        self.prompt = policy_prompt(config, checkpoint)
        files = checkpoint.files if checkpoint else ModelFiles.read(config.model.path)
        self._runtime = Runtime.start(config, files, training=False)
        self._retriever = start_retriever(config)
        self._rollouts = Rollouts(config, self._runtime, self._retriever)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._retriever.close()

    def answer(self, question: str) -> str:
        return self.method.predict(self.play([question])[0])

    def play(
        self, questions: Sequence[str], watch: Callable[[Episode], None] = lambda _: None
    ) -> list[Episode]:
        """An episode for each question, all at once. `watch` sees each as it grows."""
        if isinstance(questions, str) or not all(question.strip() for question in questions):
            raise UserError("expected a list of questions, none of them empty")
        if any(len(question) > QUESTION_CHARACTERS for question in questions):
            raise UserError(f"a question may have at most {QUESTION_CHARACTERS:,} characters")
        jobs = [
            self._rollouts.job(Question(text, text), self.config.method, self.prompt) for text in questions
        ]
        sampling = self.config.eval.temperature, self.config.eval.top_p
        self._rollouts.run(
            self._placed, [[job] for job in jobs], *sampling, lambda job, _: watch(job.episode)
        )
        return [job.episode for job in jobs]

    def evaluate(self, output: str) -> dict[str, Any]:
        """Write `results.json` and `episodes.jsonl` to `output`, and return the former."""
        if not split_list(self.config.data.eval):
            raise UserError("there is nothing to evaluate on: set --config.data.eval=FILE")
        evaluation, folder = Evaluation(self.config, self.prompt), locate(output)
        if self._checkpoint:
            run = self._checkpoint.run
            model, label = (
                model_identity(run["identity"], run["phase"], run["step"]),
                str(self._checkpoint.path),
            )
        else:
            model, label = weights_fingerprint(self.config.model.path), self.config.model.path
        return evaluation.run(self._rollouts, lambda: self._placed, folder, model, label)

    @cached_property
    def _placed(self) -> list[Weights]:
        return self._rollouts.place(sampling_weights(self.config, self._runtime, self._checkpoint))


def policy_prompt(config: Config, checkpoint: Checkpoint | None) -> str:
    """The prompt that the checkpoint was trained with, unless the config asks for another."""
    if not checkpoint:
        return read_prompt(config)
    saved, named = checkpoint.run["config"], config.agent.prompt_file
    if named and os.path.abspath(os.path.expanduser(named)) != saved["agent.prompt_file"]:
        return read_prompt(config)
    return checkpoint.run["prompt"] if config.method == saved["method"] else find_method(config.method).prompt


def sampling_weights(config: Config, runtime: Runtime, checkpoint: Checkpoint | None) -> Weights:
    """All the weights in the compute type, with no optimiser."""
    trained, frozen = runtime.trained(runtime.sizes.dtype), runtime.frozen()
    if not checkpoint:
        return load_weights(config.model.path, trained | frozen, config.seed)
    if frozen:
        checkpoint.check_base(config.model.path)
    return load_weights(config.model.path, frozen) | checkpoint.restore("weights", trained)
