"""One setting's value, checked against its field."""

import difflib
import math
import os
import re
import typing
from typing import Any, Literal
from urllib.parse import urlsplit

from srr1_jax.config.options import PREFIX, checked_option
from srr1_jax.config.schema import FIELDS, TRAITS
from srr1_jax.errors import UserError


def checked(key: str, value: Any, before: object = None) -> Any:
    """`value` as the setting's type and within its range. Text, as the command line gives it, is parsed.

    `before` is the value that it replaces.
    """
    if key.startswith(PREFIX):
        return checked_option(key, value, before)
    if key not in FIELDS:
        close = difflib.get_close_matches(key, FIELDS, n=1)
        raise UserError(f"unknown setting {key}" + (f"; did you mean {close[0]}?" if close else ""))
    field, traits = FIELDS[key], TRAITS[key]
    options = typing.get_args(field.type)
    if typing.get_origin(field.type) is Literal:
        if value not in options:
            raise UserError(f"{key} must be one of {', '.join(options)}, not {value!r}")
        return value
    if field.default is None and str(value).lower() == "none":
        return None
    kind: Any = options[0] if options else field.type
    if kind is str:
        return _checked_text(key, value)
    try:
        value = {"true": True, "false": False}[str(value).lower()] if kind is bool else kind(str(value))
        if kind is float and not math.isfinite(value):
            raise ValueError
    except KeyError, ValueError:
        expected = {bool: "true or false", int: "a whole number", float: "a finite number"}[kind]
        raise UserError(f"{key} must be {expected}, not {value!r}") from None
    if value < traits.low or (traits.above and value == traits.low):
        raise UserError(f"{key} must be {'above' if traits.above else 'at least'} {traits.low}, not {value}")
    if value > traits.high:
        raise UserError(f"{key} must be at most {traits.high}, not {value}")
    return value


def without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Saved settings with each URL cut before its query, in which format 1 could hold a key."""
    urls = (key for key in settings if key in TRAITS and TRAITS[key].names == "url")
    return settings | {key: re.split("[?#]", str(settings[key]))[0] for key in urls}


def _checked_text(key: str, value: object) -> str:
    traits = TRAITS[key]
    is_list = isinstance(value, list | tuple) and traits.names in ("paths", "list")
    items = list(value) if is_list else [value]  # type: ignore[call-overload]
    if not all(isinstance(item, str | os.PathLike | int | float) for item in items):
        raise UserError(f"{key} must be text, not {value!r}")
    text = ",".join(map(str, items))
    if traits.choices and text not in traits.choices and ":" not in text:
        raise UserError(f"{key} must be one of {', '.join(traits.choices)} or FILE.py:NAME, not {text!r}")
    return _checked_url(key, text) if traits.names == "url" else text


def _checked_url(key: str, url: str) -> str:
    if re.search("[@?#]", url):
        raise UserError(
            f"{key} must not hold a password or a query, since the config is saved: set "
            "SRR1_SEARCH_API_KEY, or SRR1_SEARCH_USER and SRR1_SEARCH_PASSWORD, in the environment"
        )
    try:
        urlsplit(url)
    except ValueError as error:
        raise UserError(f"{key} is not a URL: {error}") from None
    return url
