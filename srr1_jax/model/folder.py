"""A Hugging Face model folder, local or from the hub: its small files, and where its weights are."""

import hashlib
import json
import os
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import disable_progress_bars

from srr1_jax.config import ModelConfig
from srr1_jax.errors import UserError
from srr1_jax.model.architecture import Architecture
from srr1_jax.model.tokenizer import Tokenizer
from srr1_jax.progress import console

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would warn that PyTorch is missing

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class ModelFiles:
    """All of a model but its weights, as file names and their text. Checkpoints carry these."""

    texts: dict[str, str]

    @classmethod
    def read(cls, path: str) -> "ModelFiles":
        folder = _locate(path, SMALL_FILES)
        if not (folder / "config.json").is_file():
            raise UserError(f"model.path: {path} has no config.json")
        present = [name for name in SMALL_FILES if (folder / name).is_file()]
        return cls({name: (folder / name).read_text(encoding="utf-8-sig") for name in present})

    def write(self, folder: Path) -> None:
        for name in self.texts.keys() & SMALL_FILES:  # a checkpoint must not choose where we write
            (folder / name).write_text(self.texts[name], encoding="utf-8")

    def json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self.texts.get(name, "{}"))
        except ValueError as error:
            raise UserError(f"the model's {name} is not JSON: {error}") from None

    def architecture(self, config: ModelConfig) -> Architecture:
        import transformers  # takes seconds

        stated = self.json("config.json")
        classes = {"qwen2": "Qwen2Config", "llama": "LlamaConfig"}
        if stated.get("model_type") not in classes:
            raise UserError(f"model type {stated.get('model_type')!r} is not supported; qwen2 and llama are")
        completed = getattr(transformers, classes[stated["model_type"]]).from_dict(stated).to_dict()
        return Architecture.from_hugging_face(completed, config.lora_rank, config.lora_alpha)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from transformers import AutoTokenizer

        if not {"tokenizer.json", "vocab.json"} & self.texts.keys():
            raise UserError(
                "the model has no tokenizer: neither tokenizer.json nor vocab.json is in its folder"
            )
        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder))
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # The end ids are all that we take from generation_config.json.
        ends = self.json("generation_config.json").get("eos_token_id")
        return Tokenizer(loaded, [*(ends if isinstance(ends, list) else [ends]), loaded.eos_token_id])


def weight_files(path: str) -> list[Path]:
    """The safetensors files of `path`, downloaded if need be."""
    folder = _locate(path, WEIGHT_FILES)
    index = folder / "model.safetensors.index.json"
    names = (
        set(json.loads(index.read_bytes())["weight_map"].values())
        if index.is_file()
        else {"model.safetensors"}
    )
    for name in sorted(names):
        if not (folder / name).is_file():
            raise UserError(f"model.path: {path} lacks {name}; for a hub model, run `prepare` while online")
    return [folder / name for name in sorted(names)]


def weights_fingerprint(path: str) -> str:
    """Tells two models' weights apart by 64 samples from each file, without reading them whole."""
    digest = hashlib.sha256()
    for file in weight_files(path):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for sample in range(64):
                stream.seek(sample * size // 64)
                digest.update(stream.read(2**16))
    return digest.hexdigest()[:16]


@cache
def _locate(path: str, patterns: tuple[str, ...]) -> Path:
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    try:
        with nullcontext() if patterns == WEIGHT_FILES and console.is_terminal else disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(path, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        raise UserError(
            f"model.path: {path} is not a folder, and the hub did not serve it ({type(error).__name__}); "
            "check the name, or run `prepare` on a machine that is online"
        ) from error
