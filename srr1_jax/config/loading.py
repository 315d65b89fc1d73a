"""From a config file and its overrides to the validated, frozen settings."""

import dataclasses
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from srr1_jax.config.fields import Settings
from srr1_jax.config.files import preset_files, run_config_file, run_preset
from srr1_jax.config.lists import FIRST_EDITION, first_edition, names_own_data
from srr1_jax.config.options import PREFIX, Options
from srr1_jax.config.schema import FIELDS, TRAITS, Config, field_of
from srr1_jax.config.values import checked, without_secrets
from srr1_jax.errors import UserError, expecting
from srr1_jax.system.storage import locate, read_json

type ConfigSource = str | os.PathLike[str] | Settings | ConfigDict | Config | None
GENERATED = (("data.train", "builtin:train"), ("data.eval", "builtin:test"))


def flatten(tree: Settings, prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. An option stays whole, even if it is a mapping."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = prefix + name
        is_section = isinstance(value, Mapping) and not key.startswith(PREFIX)
        flat |= flatten(value, f"{key}.") if is_section else {key: value}
    return flat


def settings_of(config: Config) -> dict[str, Any]:
    return flatten(dataclasses.asdict(config))


def default_config() -> ConfigDict:
    """The defaults, for a config file's `get_config()` to change and return."""
    return _editable(dataclasses.asdict(Config()))


def preset(name: str) -> ConfigDict:
    """A preset's settings, for a config file that states only what differs from them."""
    return _editable(run_preset(name))


def _editable(settings: dict[str, Any]) -> ConfigDict:
    """A misspelt name fails where it is written. Types are checked on loading, so a list may replace text."""
    config = ConfigDict(settings, type_safe=False).lock()
    config.options.unlock()
    return config


def load_config(source: ConfigSource = None, overrides: Mapping[str, object] = {}) -> Config:
    """Settings from a file, a preset's name or a nested mapping, with overrides such as `{"seed": 1}`."""
    if isinstance(source, Config):
        return saved_config(settings_of(source), overrides)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if name.lower().endswith(".json"):
            with expecting("a config", name):
                source = flatten(read_json(path := locate(name)))
            if (path.parent / "identity.json").exists():  # a run's own, which resumes it wherever it lies
                return saved_config(source | {"workdir": str(path.parent)}, overrides)
        else:
            source = run_config_file(name) if Path(name).is_file() else run_preset(name)
    elif isinstance(source, ConfigDict):
        source = dict(source.to_dict())
    stated = {key: checked(key, value) for key, value in flatten(source or {}).items()}
    # A preset's prompt was written for its own method, whichever a file that builds on it names.
    prompt_file = stated.get("agent.prompt_file")
    written_for = prompt_file and presets_with("agent.prompt_file", prompt_file)
    config = _combine(stated, overrides, (written_for[0] if written_for else stated).get("method"))
    for key, value in stated.items():
        if key not in overrides and not has_effect(key, config) and value != FIELDS[key].default:
            switched_by_a_flag = has_effect(key, _build(Config, _with_data(stated)))
            if not switched_by_a_flag and not presets_with(key, value):
                raise _without_effect(key)
    return config


def saved_config(settings: Settings, overrides: Mapping[str, object] = {}) -> Config:
    """The settings that a run saved, by their dotted names, with overrides."""
    saved = {key: checked(key, value) for key, value in without_secrets(dict(settings)).items()}
    # The generated data was only a default, and gives way to the user's as it does in a new config.
    keys = ("data.train", "retriever.corpus")
    brings_own = any(names_own_data(checked(key, overrides[key])) for key in keys if key in overrides)
    if brings_own and not any(names_own_data(saved.get(key)) for key in keys):
        saved = {key: value for key, value in saved.items() if not is_generated(key, value)}
    return _combine(saved, overrides, saved.get("method"))


def is_generated(key: str, value: object) -> bool:
    """Whether a setting names the generated questions that are its default."""
    return (key, str(value).removesuffix(FIRST_EDITION)) in GENERATED


def with_first_edition(settings: Settings) -> dict[str, Any]:
    """The settings, with the built-in data as version 0.1.0 had it."""
    sources = (key for key, traits in TRAITS.items() if traits.names == "paths" and settings.get(key))
    return dict(settings) | {key: first_edition(settings[key]) for key in sources}


def changed(config: Config, changes: Settings) -> Config:
    """`config` with other values under some dotted names. Nothing is checked."""
    return _build(Config, settings_of(config) | dict(changes))


def has_effect(key: str, config: Config) -> bool:
    need = TRAITS[field_of(key)].needs
    return need is None or bool(need.is_met(config))


def share_a_prompt(method: str, other: str) -> bool:
    """A prompt that was written for `srr1` serves its ablation too, so that the two can be compared."""
    return method == other or {method, other} == {"srr1", "srr1_keep"}


def _combine(stated: dict[str, Any], overrides: Settings, prompt_is_for: str | None) -> Config:
    given = {key: checked(key, value, stated.get(key)) for key, value in flatten(overrides).items()}
    values = stated | given
    method = values.get("method", Config.method)
    if "agent.prompt_file" not in given and not share_a_prompt(method, prompt_is_for or Config.method):
        values["agent.prompt_file"] = ""
    config = _build(Config, _with_data(values))
    for key, value in given.items():
        if (need := TRAITS[field_of(key)].needs) and not need.is_met(config) and value not in ("", None):
            is_tuning = need.switches and (value == FIELDS[key].default or given.keys() & need.switches)
            if not is_tuning:
                raise _without_effect(key)
    if config.train.updates > config.train.batch:
        raise UserError(f"train.updates must be at most train.batch ({config.train.batch})")
    return config


def _with_data(values: dict[str, Any]) -> dict[str, Any]:
    """The generated questions stand in for unset ones, but never beside a user's own data."""
    train, results = values.get("data.train"), values.get("data.eval")
    if train is None:
        own = any(names_own_data(values.get(k)) for k in ("data.eval", "data.validation", "retriever.corpus"))
        train = "" if own else "builtin:train"
    if results is None:
        edition = FIRST_EDITION * train.endswith(FIRST_EDITION)
        results = f"builtin:test{edition}" if train and not names_own_data(train) else ""
    return values | {"data.train": train, "data.eval": results}


def _without_effect(key: str) -> UserError:
    need = TRAITS[key].needs
    return UserError(f"{key} has no effect unless {need and need.words}; change that, or leave {key} out")


def presets_with(key: str, value: Any) -> list[dict[str, Any]]:
    return [settings for settings in _presets() if settings[key] == value]


@cache
def _presets() -> list[dict[str, Any]]:
    return [flatten(run_preset(name)) for name in preset_files()]


def _build(section: Any, values: Settings, prefix: str = "") -> Any:
    if section is Options:
        return Options({k.removeprefix(PREFIX): v for k, v in values.items() if k.startswith(PREFIX)})
    return section(
        **{
            field.name: _build(field.type, values, f"{prefix}{field.name}.")
            if dataclasses.is_dataclass(field.type) or field.type is Options
            else values.get(prefix + field.name, field.default)
            for field in dataclasses.fields(section)
        }
    )
