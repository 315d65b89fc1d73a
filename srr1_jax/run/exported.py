"""`srr1.json`: the settings that an export brings to `serve`, `ask` and `eval`, as a checkpoint does."""

import os
from pathlib import Path
from typing import Any

from srr1_jax.config import Config, flatten, load_config
from srr1_jax.config.fields import Settings
from srr1_jax.config.inputs import portable_settings
from srr1_jax.config.loading import ConfigSource, saved_config, share_a_prompt
from srr1_jax.config.schema import TRAITS
from srr1_jax.errors import UserError, expecting
from srr1_jax.system.storage import locate, read_json

SETTINGS, PROMPT = "srr1.json", "prompt.txt"
RETRIEVAL = ("backend", "passage_words", "top_k", "encoder", "reranker", "candidates")
BROUGHT = (
    *("method", "eval.temperature", "eval.top_p"),
    *(f"retriever.{name}" for name in RETRIEVAL),
    *(key for key in TRAITS if key.startswith(("agent.", "reward.")) and not TRAITS[key].names),
)


def exported_settings(config: Config) -> dict[str, Any]:
    """An export gets published, so these hold no address, and no more of a path than its last name."""
    settings = portable_settings(config) | {"method": Path(config.method).name}
    if not config.retriever.is_local:
        settings["retriever.backend"] = "embedded"
    for key in ("retriever.encoder", "retriever.reranker"):
        if os.path.isabs(settings[key]):
            settings[key] = f"./{Path(settings[key]).name}"
    return {key: settings[key] for key in BROUGHT}


def is_export(place: str) -> bool:
    folder = Path(os.path.expanduser(place))
    return (folder / SETTINGS).is_file() or any(folder.glob("*.safetensors"))


def export_config(place: str, source: ConfigSource, overrides: Settings) -> Config:
    """The export's settings, or those of `source` with its model and prompt; then the overrides."""
    folder, given = Path(os.path.expanduser(place)), flatten(overrides)
    if not (folder / SETTINGS).exists():
        raise UserError(
            f"{place} is a model without {SETTINGS}; export it again, or name it in --config.model.path"
        )
    with expecting("an export's settings", folder / SETTINGS):
        saved = read_json(locate(folder / SETTINGS))
        saved = {key: saved[key] for key in BROUGHT if key in saved or key == "method"}
    method, own = str(saved["method"]), {"model.path": str(folder)}
    if source is None and ":" in method and "method" not in given:
        raise UserError(f"the export's method is code; to import it, pass --config.method=PATH/{method}")
    wanted = str(given.get("method") or (load_config(source).method if source else method))
    if share_a_prompt(Path(wanted).name, method):
        own["agent.prompt_file"] = str(folder / PROMPT)
    if source is not None:
        return load_config(source, own | given)
    return saved_config(saved | {"data.train": "", "data.eval": ""}, own | given)
