"""Resuming a run that 0.1.0 began. It hashed its inputs in other ways, and some defaults have changed."""

from typing import Any

from etils import epath

from srr1_jax.config import Config, flatten, load_config, split_list
from srr1_jax.config.fields import Settings
from srr1_jax.config.inputs import is_pooled, retriever_config
from srr1_jax.config.loading import changed, settings_of, with_first_edition
from srr1_jax.config.options import PREFIX
from srr1_jax.config.schema import FIELDS
from srr1_jax.data import fingerprint, read_questions
from srr1_jax.errors import UserError
from srr1_jax.model.folder import ModelFiles, weights_fingerprint
from srr1_jax.run.checkpoint import RL, WARM_START, Checkpoint
from srr1_jax.run.inherited import read_prompts
from srr1_jax.run.registry import Registry
from srr1_jax.run.stages import format_1_base
from srr1_jax.system.digests import digest
from srr1_jax.system.progress import say
from srr1_jax.system.storage import read_json, read_lines
from srr1_jax.training.demonstrations import is_decomposed

TRAIN, TEST = "builtin:train@1", "builtin:test@1"
OLD_RECIPE = {
    "retriever.top_k": 2,
    "agent.document_tokens": 160,
    "agent.max_tokens": 1024,
    "reward.count_start": 2,
    "warm_start.steps": 10,
    "warm_start.batch": 3,
    "warm_start.learning_rate": 1e-4,
    "warm_start.schedule": "constant",
    "train.learning_rate": 3e-5,
    "train.steps": 50,
    "eval.limit": 200,
}
ADDED = (
    "retriever.reranker",
    "train.optimiser",
    "train.schedule",
    "train.warmup_steps",
    "warm_start.schedule",
    "reward.retrieval_gate",
    "reward.refine_gate",
)


def as_begun(config: Config, workdir: epath.Path, saved: Settings) -> Config:
    """`config` with the old defaults that the run's `saved` identity shows it to have used."""
    recipe = _old_recipe(config, _last_settings(workdir))
    if new := [key for key, value in {**settings_of(config), **recipe}.items() if _is_new(key, value)]:
        raise UserError(
            f"{workdir} holds a run that began without {new[0]}; leave it out, or choose another workdir"
        )
    config = changed(config, with_first_edition(settings_of(config)))
    kept: dict[str, Any] = {}
    if config.loss.beta and not config.loss.kl_share:
        kept["loss.kl_share"] = saved["loss.kl_share"]
    if (saved.get("agent.turn_tokens"), config.agent.turn_tokens) == (8192, 1024):  # the paper's presets
        kept["agent.turn_tokens"] = 8192
    if (saved.get("warm_start.steps"), config.warm_start.steps) == (6, 20):  # the quickstart
        kept["warm_start.steps"] = 6
    kept |= recipe
    if not config.data.train:
        kept["data.train"] = TRAIN
    if config.warm_start.steps and not config.warm_start.data and not _has_demonstrations(config):
        kept["warm_start.data"] = TRAIN
    if config.eval.every and not config.data.validation and _validated_on_results(workdir):
        kept["data.validation"] = config.data.eval or TEST
    kept |= _prompt(config, saved.get("agent.prompt_file")) | _corpus(changed(config, kept), saved)
    if kept:
        say(f"This run keeps what it began with: {', '.join(f'{k}={v!r}' for k, v in kept.items())}.")
    if "@" not in config.model.path:
        kept["model.path"] = (
            format_1_base(config.model.path, saved.get("model.path", "")) or config.model.path
        )
    return changed(config, kept)


def model_files(workdir: epath.Path) -> ModelFiles | None:
    """The model as it was saved, since 0.1.0 tied some heads that are now kept apart."""
    checkpoint = Checkpoint.latest(workdir / RL) or Checkpoint.latest(workdir / WARM_START)
    return checkpoint.files if checkpoint else None


def identity(config: Config, today: Settings, saved: Settings, positions: int) -> dict[str, Any]:
    """The run's identity as 0.1.0 took it, from the one that this version takes."""
    settings = settings_of(config)
    files = {
        key: [fingerprint(source, format=1) for source in split_list(settings[key])]
        for key in ("data.train", "warm_start.data")
    }
    if config.warm_start.data == TRAIN and saved.get("warm_start.data") == []:
        files["warm_start.data"] = []  # it stood in for questions without decompositions
    names = (key for key in ("method", "reward.function") if ".py:" not in settings[key])
    old = (
        files | {key: settings[key] for key in names} | {"model.path": weights_fingerprint(config.model.path)}
    )
    if saved.get("agent.max_tokens", 0) > positions:  # which is refused now, so the user had to lower it
        old["agent.max_tokens"] = saved["agent.max_tokens"]
    if config.retriever.index:  # its name is compared, and one that we built refuses another corpus
        old["retriever.corpus"] = saved.get("retriever.corpus")
    elif "retriever.corpus" in today:
        old["retriever.corpus"] = _corpus_identity(config)
    return {key: old.get(key, value) for key, value in today.items()}


def _last_settings(workdir: epath.Path) -> Settings:
    return flatten(read_json(file)) if (file := workdir / "config.json").exists() else {}


def _old_recipe(config: Config, saved: Settings) -> dict[str, Any]:
    """What `smol135m_builtin` was, for a command that names that preset with at most a few flags."""
    now, preset = settings_of(config), settings_of(load_config("smol135m_builtin"))
    from_preset = [key for key in OLD_RECIPE if now[key] == preset[key]]
    is_that_preset = 2 * len(from_preset) > len(OLD_RECIPE)
    then = {key: saved.get(key, FIELDS[key].default) for key in from_preset if is_that_preset}
    return {key: value for key, value in then.items() if value == OLD_RECIPE[key]}


def _validated_on_results(workdir: epath.Path) -> bool:
    """Whether the run had `eval.every` under 0.1.0, which took the questions of `data.eval` for it."""
    if any(line["phase"] == "eval" and "set" not in line for line in read_lines(workdir / "metrics.jsonl")):
        return True
    last = _last_settings(workdir)
    return bool(last.get("eval.every")) and last.get("data.validation") in (
        None,
        last.get("data.eval") or TEST,
    )


def _is_new(key: str, value: object) -> bool:
    """Whether a setting asks for what 0.1.0 could not do, and so did not record."""
    return key.startswith(PREFIX) or (key in ADDED and value != FIELDS[key].default)


def _has_demonstrations(config: Config) -> bool:
    questions = (
        q for s in split_list(config.data.train or TRAIN) for q in read_questions(s, config.data.columns)
    )
    return any(is_decomposed(q) and len(q.hops) <= config.agent.max_searches for q in questions)


def _prompt(config: Config, saved: str | None) -> dict[str, str]:
    """A preset's prompt went to any method that a file named, and to none that a flag named."""
    if config.method == "srr1" or (config.agent.prompt_file and config.method != "srr1_keep"):
        return {}
    other = "" if config.agent.prompt_file else load_config("quickstart").agent.prompt_file
    prompts = read_prompts(changed(config, {"agent.prompt_file": other}), Registry())
    return {"agent.prompt_file": other} if digest(prompts[config.method]) == saved else {}


def _corpus(config: Config, saved: Settings) -> dict[str, str]:
    """An unset `data.eval` put the generated test paragraphs into a pooled corpus."""
    if not is_pooled(config) or config.data.eval:
        return {}
    mixed = {"retriever.corpus": f"{config.data.train},{TEST}"}
    return mixed if _corpus_identity(changed(config, mixed)) == saved.get("retriever.corpus") else {}


def _corpus_identity(config: Config) -> str:
    retriever = retriever_config(config)
    sources = [fingerprint(source, format=1) for source in split_list(retriever.corpus)]
    return digest([sources, retriever.passage_words])
