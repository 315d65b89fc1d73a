"""What a run and an evaluation are made of. Resuming, evaluation, `compare` and `best/` all ask here.

Each input counts by what was loaded, once, and never by its path: a moved file is the same input, and one
that is edited while a run lasts does not change what the run records.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from srr1_jax.agents.answers import RULES
from srr1_jax.config import flatten
from srr1_jax.config.loading import has_effect, settings_of, share_a_prompt
from srr1_jax.config.schema import TRAITS
from srr1_jax.data.solved import Solved
from srr1_jax.episode import Question, Record
from srr1_jax.system.digests import digest, file_digest

if TYPE_CHECKING:  # `compare` asks here too, and starts without JAX
    from srr1_jax.run.components import Components

MODEL_FILES = "model's config, tokenizer or chat template"
# Conditions that move the scores, yet are seldom what a comparison is about.
CONFOUNDERS = ("corpus", "backend", "server", "top_k", "temperature", "top_p", "seed", "limits", "dtype")


def questions_identity(questions: Iterable[Question]) -> str:
    def described(question: Question) -> list[object]:
        hops = [
            [h.question, h.answer, h.support and [h.support.title, h.support.text]] for h in question.hops
        ]
        saved = [each.to_record() for each in question.segments] if isinstance(question, Solved) else []
        return [question.id, question.text, question.answers, hops, dict(question.metadata), saved]

    return digest([described(question) for question in questions])


def weights_identity(files: Sequence[Path]) -> str:
    with ThreadPoolExecutor() as threads:
        return digest(list(threads.map(file_digest, files)))


def run_identity(loaded: Components, train: Sequence[Question], warm: Sequence[Question]) -> Record:
    """All that may not change when a run resumes, under the names of the settings."""
    config, registry = loaded.config, loaded.registry
    settings = settings_of(config) | {
        "model.path": loaded.model.base_identity,
        "data.train": questions_identity(train),
        "warm_start.data": questions_identity(warm),
        "retriever.corpus": loaded.corpus_identity,
        "agent.prompt_file": digest(loaded.agent.prompt),
        "loss.kl_share": config.loss.kl_sample,
        "options.*": sorted(config.options),
    }
    # The corpus's identity has the content of these, wherever they lie.
    files = ["encoder", "reranker", *["index"] * config.retriever.is_local]
    settings |= {f"retriever.{name}": settings[f"retriever.{name}"] and "(set)" for name in files}
    return (
        {
            key: registry.identity(str(settings[key])) if traits.names == "code" else settings[key]
            for key, traits in TRAITS.items()
            if not traits.may_change and has_effect(key, config)
        }
        | {f"options.{k}": digest(v) for k, v in config.options.items()}
        | {MODEL_FILES: digest(loaded.model.files.texts)}
    )


def recipe_and_seed(identity: Record) -> Record:
    """A run's identity in two parts, so that `compare` knows the seeds of one recipe."""
    recipe = {key: value for key, value in identity.items() if key != "seed"}
    return {"recipe": digest(recipe), "seed": identity["seed"]} if "seed" in identity else {}


def evaluation_conditions(
    loaded: Components, methods: Sequence[str], data: Mapping[str, Sequence[Question]]
) -> Record:
    """All that an evaluation's results depend on, apart from the model."""
    config, identity = loaded.config, loaded.registry.identity
    return {
        "dtype": config.model.dtype,
        "data": {name: questions_identity(questions) for name, questions in data.items()},
        "limit": config.eval.limit,
        "corpus": loaded.corpus_identity,
        "backend": identity(config.retriever.backend),
        # A few answers are all that such a server shows of its corpus, so its address counts too.
        "server": digest(config.retriever.url) if config.retriever.backend == "http" else None,
        "top_k": config.retriever.top_k,
        "seed": config.seed,
        "temperature": config.eval.temperature,
        "top_p": config.eval.top_p,
        "prompts": {method: digest(loaded.agents[method].prompt) for method in methods},
        "limits": {k: v for k, v in vars(config.agent).items() if k != "prompt_file"},
        "reward": {k: v for k, v in vars(config.reward).items() if not TRAITS[f"reward.{k}"].may_change},
        "options": dict(config.options),
        "code": [identity(name) for name in (*methods, config.reward.function)],
        "scoring": RULES,
        "token_ids": config.log.token_ids,
    } | ({"samples": config.eval.samples} if config.eval.samples > 1 else {})


def differing(one: Record, other: Record) -> list[str]:
    """The names under which two identities differ. One that a side did not record is no difference."""

    def differ(ours: object, theirs: object) -> bool:
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return bool(differing(ours, theirs))
        return ours != theirs

    return [name for name in one if name in other and differ(one[name], other[name])]


def confounders(one: Record, other: Record, methods: Mapping[str, str]) -> list[str]:
    """What, beside the model and the questions, tells two evaluations apart. `methods` pairs theirs up."""
    alike = {ours: theirs for ours, theirs in methods.items() if share_a_prompt(ours, theirs)}

    def conditions(settings: Record, names: Iterable[str]) -> Record:
        prompts, code = settings.get("prompts", {}), settings.get("code", [None])
        own_code = dict(zip(prompts, code, strict=False))
        return {name: settings[name] for name in CONFOUNDERS if name in settings} | {
            "prompts": [prompts.get(name) for name in names],
            "code": [own_code.get(name) for name in names if ":" in name],
            "reward": flatten(settings.get("reward", {})) | {"function": code[-1]},
            "options": digest(settings.get("options", {})),
            "scoring": settings.get("scoring", 1),
        }

    return differing(conditions(one, alike.keys()), conditions(other, alike.values()))
