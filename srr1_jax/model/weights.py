"""Safetensors files to sharded arrays, and back."""

import json
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from srr1_jax.config import MeshConfig, ModelConfig
from srr1_jax.errors import UserError
from srr1_jax.model.architecture import Architecture, Weights, is_adapter, is_stacked
from srr1_jax.model.decoder import Decoder
from srr1_jax.model.folder import ModelFiles, weight_files
from srr1_jax.model.layout import abstract_weights
from srr1_jax.model.sharding import make_mesh
from srr1_jax.platform import platform_of


def load_model(
    path: str, *, dtype: Any = "float32", lora_rank: int = 0, lora_alpha: float = 32.0, seed: int = 0
) -> Decoder:
    """A hub model or a folder as a Flax NNX module on the first device. `seed` starts new adapters."""
    architecture = ModelFiles.read(path).architecture(ModelConfig(lora_rank=lora_rank, lora_alpha=lora_alpha))
    device = jax.local_devices()[0]
    like = abstract_weights(architecture, make_mesh(MeshConfig(), architecture, [device]), dtype)
    weights = jax.device_put(load_weights(path, like, seed), device)
    return Decoder(architecture, platform_of(device), weights, jnp.dtype(dtype))


def load_weights(path: str, wanted: Weights, seed: int = 0) -> Weights:
    """The `wanted` weights from a model folder; adapters start afresh.

    A host reads one weight at a time, only its own shards and in the file's type. The devices widen it.
    """
    if not wanted:
        return {}
    with ExitStack() as stack:
        tensors: dict[str, Any] = {}
        for file in weight_files(path):
            try:
                opened = stack.enter_context(safetensors.safe_open(file, framework="numpy"))
            except safetensors.SafetensorError as error:
                raise UserError(f"{file} is damaged ({error}); download it again") from None
            tensors |= {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        shapes = {
            name: (len(like), *like[0].shape) if isinstance(like, tuple) else like.shape
            for name, like in wanted.items()
        }
        readers = {
            name: partial(_new_adapter, name, shape, seed)
            if is_adapter(name)
            else _reader(path, tensors, name, shape)
            for name, shape in shapes.items()
        }
        return {name: _load(readers[name], like) for name, like in wanted.items()}


def _load(read: Callable[[Any], np.ndarray], like: Any) -> Any:
    if isinstance(like, tuple):  # an array for each layer
        return tuple(
            _load(lambda index, n=n: read((slice(n, n + 1), *index))[0], each)  # type: ignore[misc]
            for n, each in enumerate(like)
        )
    return (
        jax.make_array_from_callback(like.shape, like.sharding, read).astype(like.dtype).block_until_ready()
    )


def export_weights(
    folder: Path, files: ModelFiles, architecture: Architecture, read: Callable[[str], np.ndarray], dtype: str
) -> None:
    """Write a folder that `transformers` loads, with adapters merged. Holds one stacked weight at a time."""
    names = [name for name in architecture.shapes() if not is_adapter(name)]
    weight_map: dict[str, str] = {}
    size = 0
    for number, name in enumerate(names, 1):
        weight = read(name)
        stem = name.removesuffix(".weight")
        if f"{stem}.lora_a" in architecture.shapes():
            scale = architecture.lora_alpha / architecture.lora_rank
            weight = weight.astype(np.float32) + scale * read(f"{stem}.lora_b") @ read(f"{stem}.lora_a")
        weight = weight.astype(jnp.dtype(dtype), copy=False)
        tensors = dict(
            zip(_file_names(name, len(weight)), weight if is_stacked(name) else [weight], strict=True)
        )
        shard = f"model-{number:05}-of-{len(names):05}.safetensors"
        safetensors.numpy.save_file(tensors, folder / shard, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, shard)
        size += weight.nbytes
    config = files.json("config.json") | {"dtype": dtype}
    config.pop("torch_dtype", None)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    files.write(folder)
    for name, value in {"model.safetensors.index.json": index, "config.json": config}.items():
        (folder / name).write_text(json.dumps(value, indent=2))


def _file_names(name: str, layers: int) -> list[str]:
    if is_stacked(name):
        return [f"model.layers.{layer}.{name.removeprefix('layers.')}" for layer in range(layers)]
    return [name if name.startswith("lm_head") else f"model.{name}"]


def _reader(
    path: str, tensors: dict[str, Any], name: str, shape: tuple[int, ...]
) -> Callable[[Any], np.ndarray]:
    parts, expected = _file_names(name, shape[0]), shape[is_stacked(name) :]
    for part in parts:
        if part not in tensors:
            raise UserError(f"{path} has no tensor {part}")
        if (found := tuple(tensors[part].get_shape())) != expected:
            raise UserError(f"{path}: {part} has shape {found}, but config.json implies {expected}")
    if is_stacked(name):
        return lambda index: np.stack([tensors[part][index[1:]] for part in parts[index[0]]])
    return lambda index: tensors[parts[0]][index]


def _new_adapter(name: str, shape: tuple[int, ...], seed: int, index: Any) -> np.ndarray:
    """B starts at zero, so the adapted model starts as its base."""
    bound = shape[-1] ** -0.5 if name.endswith("lora_a") else 0
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return generator.uniform(-bound, bound, shape).astype(np.float32)[index]
