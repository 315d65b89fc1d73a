"""From a config file and its overrides to the validated, frozen settings."""

import dataclasses
import difflib
import importlib.util
import math
import pkgutil
import runpy
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from ml_collections import ConfigDict

from srr1_jax.config.schema import Config
from srr1_jax.errors import UserError, one_line


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _fields(section: Any = Config, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


FIELDS = dict(_fields())


def default_config() -> ConfigDict:
    """The defaults, for a config file's `get_config()` to change and return."""
    return ConfigDict(dataclasses.asdict(Config())).lock()


def preset(name: str) -> ConfigDict:
    """A preset's settings, for a config file that states only what differs from them."""
    return ConfigDict(_run_config_file(_preset_path(name))).lock()


def load_config(source: str | Mapping[str, Any] | None = None, overrides: Mapping[str, Any] = {}) -> Config:
    """Settings from a file, a preset's name or a nested mapping, with overrides such as `{"seed": 1}`."""
    tree = _run_config_file(source) if isinstance(source, str) else source or {}
    stated = flatten(tree)
    if "method" in overrides and overrides["method"] != stated.get("method", Config.method):
        stated["agent.prompt_file"] = ""  # it was written for the other method
    values = {key: _checked(key, value) for key, value in (stated | dict(overrides)).items()}
    config = _build(Config, values)
    try:
        server = urlsplit(config.retriever.url).netloc
    except ValueError as error:
        raise UserError(f"retriever.url is not a URL: {error}") from None
    if "@" in server:
        raise UserError(
            "retriever.url must not hold a password, since the config is saved: "
            "set SRR1_SEARCH_USER and SRR1_SEARCH_PASSWORD in the environment"
        )
    if config.train.updates > config.train.batch:
        raise UserError(f"train.updates must be at most train.batch ({config.train.batch})")
    return config


def _run_config_file(source: str) -> dict[str, Any]:
    path = source if Path(source).is_file() else _preset_path(source)
    try:
        return runpy.run_path(path)["get_config"]().to_dict()
    except Exception as error:
        raise UserError(
            f"{source}: get_config() must return a ConfigDict, but {type(error).__name__}: {one_line(error)}"
        ) from error


def _preset_path(name: str) -> str:
    spec = importlib.util.find_spec("srr1_jax.presets")
    folders = list(spec.submodule_search_locations or []) if spec else []
    presets = [module.name for module in pkgutil.iter_modules(folders)]
    if name not in presets:
        raise UserError(f"{name} is neither a config file nor a preset ({', '.join(presets)})")
    return f"{folders[0]}/{name}.py"


def _build(section: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    return section(
        **{
            field.name: _build(field.type, values, f"{prefix}{field.name}.")
            if dataclasses.is_dataclass(field.type)
            else values.get(prefix + field.name, field.default)
            for field in dataclasses.fields(section)
        }
    )


def _checked(key: str, value: Any) -> Any:
    """`value` as the setting's type and within its range. Text, as the command line gives it, is parsed."""
    if key not in FIELDS:
        close = difflib.get_close_matches(key, FIELDS, n=1)
        raise UserError(f"unknown setting {key}" + (f"; did you mean {close[0]}?" if close else ""))
    field = FIELDS[key]
    options = typing.get_args(field.type)
    if typing.get_origin(field.type) is Literal:
        if value not in options:
            raise UserError(f"{key} must be one of {', '.join(options)}, not {value!r}")
        return value
    if type(None) in options and str(value).lower() == "none":
        return None
    kind: Any = options[0] if options else field.type
    try:
        value = {"true": True, "false": False}[str(value).lower()] if kind is bool else kind(str(value))
        if kind is float and not math.isfinite(value):
            raise ValueError
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a finite number"}[kind]
        raise UserError(f"{key} must be {expected}, not {value!r}") from None
    if bounds := field.metadata:
        if value < bounds["low"] or (bounds["above"] and value == bounds["low"]):
            raise UserError(
                f"{key} must be {'above' if bounds['above'] else 'at least'} {bounds['low']}, not {value}"
            )
        if value > bounds["high"]:
            raise UserError(f"{key} must be at most {bounds['high']}, not {value}")
    return value


def split_list(setting: str) -> list[str]:
    """The items of a comma-separated setting."""
    return [item.strip() for item in setting.split(",") if item.strip()]
