"""What a checkpoint brings to a command: its settings and its prompt."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from srr1_jax.config import Config, flatten, load_config, split_list
from srr1_jax.config.fields import Settings
from srr1_jax.config.inputs import is_pooled, portable_settings
from srr1_jax.config.lists import names_own_data
from srr1_jax.config.loading import (
    ConfigSource,
    changed,
    is_generated,
    saved_config,
    share_a_prompt,
    with_first_edition,
)
from srr1_jax.config.schema import FIELDS, TRAITS
from srr1_jax.errors import UserError
from srr1_jax.run.checkpoint import Checkpoint
from srr1_jax.run.object_identity import UNNAMED
from srr1_jax.run.registry import Registry
from srr1_jax.run.stages import began_with

SAVED_PROMPT = "(the checkpoint's)"  # stands in `agent.prompt_file`
MODEL = ("model.path", "model.lora_rank", "model.lora_alpha")


def checkpoint_config(
    checkpoint: Checkpoint,
    source: ConfigSource = None,
    overrides: Mapping[str, object] = {},
    *,
    imports: bool = True,
) -> Config:
    """The checkpoint's settings, or those of `source` with its model and prompt; then the overrides.

    `imports` says whether the command will import the method and search, which a checkpoint alone must not
    decide.
    """
    saved = checkpoint.run["config"]
    if source is None:
        config = saved_config(_inherited(saved, overrides), overrides)
        if imports:
            _check_trust(config, overrides)
    else:
        config = load_config(source, {key: saved[key] for key in MODEL} | dict(overrides))
    _check_effect(checkpoint, config, overrides)
    has_own_prompt = config.agent.prompt_file and not share_a_prompt(config.method, saved["method"])
    if "agent.prompt_file" in overrides or has_own_prompt:
        return config
    return changed(config, {"agent.prompt_file": SAVED_PROMPT})


def read_prompts(config: Config, registry: Registry, checkpoint: Checkpoint | None = None) -> dict[str, str]:
    """The prompts of `method` and of `eval.methods`. `agent.prompt_file` is read once."""
    names, file = [config.method, *split_list(config.eval.methods)], config.agent.prompt_file
    prompts = {name: registry.method(name).prompt for name in names}
    if checkpoint and file == SAVED_PROMPT:
        return prompts | {
            name: checkpoint.run["prompt"] for name in names if _was_trained_for(checkpoint, name, registry)
        }
    if not file:
        return prompts
    try:
        text = Path(file).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"agent.prompt_file: cannot read {file}: {error}") from None
    return prompts | {name: text for name in names if share_a_prompt(name, config.method)}


def check_effect_on_answers(config: Config, overrides: Settings, has_checkpoint: bool) -> None:
    """Refuse the overrides that seem to steer `eval` or `ask`, and would not."""
    for name in ("temperature", "top_p"):
        if f"rollout.{name}" in overrides and f"eval.{name}" not in overrides and not has_checkpoint:
            raise UserError(f"rollout.{name} has no effect outside training; set eval.{name}")
    methods = split_list(config.eval.methods)
    if (
        methods
        and overrides.get("agent.prompt_file")
        and not any(share_a_prompt(m, config.method) for m in methods)
    ):
        raise UserError(
            f"agent.prompt_file belongs to method {config.method}, which is not among those evaluated; "
            f"pass --config.method={methods[0]} too"
        )


def _was_trained_for(checkpoint: Checkpoint, method: str, registry: Registry) -> bool:
    saved = checkpoint.run["config"]
    # A user's own method keeps its prompt file when its code has been moved or mended.
    names = (":" * (":" in name) + name.rpartition(":")[2] for name in (method, saved["method"]))
    if saved["agent.prompt_file"] and share_a_prompt(*names):
        return True
    return method == saved["method"] or registry.identity(method) == checkpoint.run["identity"]["method"]


def _inherited(saved: Settings, overrides: Settings) -> dict[str, Any]:
    settings = {key: value for key, value in saved.items() if key not in TRAITS or not TRAITS[key].local}
    if ":" in settings["reward.function"]:
        del settings["reward.function"]
    # The generated data was only a default, and gives way to the user's as it does in a new config.
    if is_generated("data.train", saved["data.train"]) and names_own_data(
        str(overrides.get("data.eval", ""))
    ):
        del settings["data.train"]
    is_format_1 = "data.validation" not in saved
    if is_format_1 and saved["data.eval"] == "builtin:test":
        del settings["data.eval"]
    return with_first_edition(settings) if is_format_1 else settings


def _check_trust(config: Config, overrides: Settings) -> None:
    for key, name in {"method": config.method, "retriever.backend": config.retriever.backend}.items():
        if ":" in name and key not in overrides:
            named = "FILE.py:NAME, or the object to api.load" if name.startswith(UNNAMED) else name
            raise UserError(f"the checkpoint's {key} is code; to import it, pass --config.{key}={named}")
    has_secret = any(os.environ.get(f"SRR1_SEARCH_{name}") for name in ("API_KEY", "PASSWORD"))
    elsewhere = urlsplit(config.retriever.url).hostname not in ("127.0.0.1", "localhost", "::1")
    if has_secret and elsewhere and not config.retriever.is_local and "retriever.url" not in overrides:
        raise UserError(
            "to send your credentials to the checkpoint's server, "
            f"pass --config.retriever.url={config.retriever.url}"
        )


def _check_effect(checkpoint: Checkpoint, config: Config, overrides: Settings) -> None:
    """Repeating the flags that trained a checkpoint is fine. Other values for them would be ignored."""
    saved, now = checkpoint.run["config"], portable_settings(config)
    for key in flatten(overrides).keys() & FIELDS:
        was = saved.get(key, FIELDS[key].default)
        is_settled = TRAITS[key].training or key == "model.lora_rank"
        if key == "data.train":
            is_settled = not is_pooled(config)
        if key == "model.path" and not saved["model.lora_rank"]:  # adapters need their base, wherever it is
            is_settled = not began_with(checkpoint, now[key])
        if is_settled and now[key] != was:
            raise UserError(f"{key} has no effect on {checkpoint.path}, which has {was!r}; leave it out")
