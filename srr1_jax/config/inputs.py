"""What a config names outside itself: its corpus, and the paths that must hold from any folder."""

import dataclasses
import glob
import os
from typing import Any

from srr1_jax.config.lists import split_list
from srr1_jax.config.loading import settings_of
from srr1_jax.config.schema import TRAITS, Config, RetrieverConfig, field_of


def is_pooled(config: Config) -> bool:
    """With no corpus, index or other source of passages, the question files' paragraphs are the corpus."""
    return config.retriever.is_indexed and not (config.retriever.corpus or config.retriever.index)


def retriever_config(config: Config) -> RetrieverConfig:
    if not is_pooled(config):
        return config.retriever
    settings = config.data.train, config.data.eval, config.data.validation
    sources = dict.fromkeys(source for setting in settings for source in split_list(setting))
    return dataclasses.replace(config.retriever, corpus=",".join(sources))


def portable_settings(config: Config) -> dict[str, Any]:
    """The settings by their dotted names, with local paths made absolute."""
    settings = settings_of(config)
    for key, value in settings.items():
        if TRAITS[field_of(key)].names == "path" or (key == "retriever.index" and config.retriever.is_local):
            settings[key] = _absolute(value)
        elif TRAITS[field_of(key)].names == "paths":
            settings[key] = ",".join(map(_absolute, split_list(value)))
    return settings


def _absolute(place: str) -> str:
    path = os.path.expanduser(place)
    if os.path.exists(path):
        return os.path.abspath(path)
    return os.path.join(glob.escape(os.getcwd()), path) if any(glob.iglob(path, recursive=True)) else place
