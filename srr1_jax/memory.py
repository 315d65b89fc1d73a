"""Device memory from the model's config alone, and the sizes that fit in it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from srr1_jax.config import Config
from srr1_jax.errors import UserError
from srr1_jax.hosts import MEMORY_FRACTION
from srr1_jax.model.architecture import Architecture, is_stacked
from srr1_jax.model.sharding import MESH_AXES, check_replicas, mesh_shape, weight_spec

GIB = 2**30
PLANNED_SHARE = 0.8  # sizes left open aim at this much of a device; the rest is for fragmentation
BAND_SLOTS = 8  # decoding slots that attend together on an accelerator, and so read a shared prefix once
USUAL_CONTEXT = 1536  # tokens of cache for a slot; longer episodes borrow from shorter ones


@dataclass(frozen=True)
class Hardware:
    platform: str  # cpu, gpu or tpu
    devices: int
    hosts: int
    device_bytes: int

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Hardware":
        local = [device for device in devices if device.process_index == jax.process_index()]
        device = local[0]
        if device.platform == "cpu":
            size = psutil.virtual_memory().total / len(local)
        else:
            size = device.memory_stats()["bytes_limit"] / (MEMORY_FRACTION if device.platform == "gpu" else 1)
        return cls(device.platform, len(devices), len(devices) // len(local), int(size))

    @property
    def usable_bytes(self) -> int:
        return int(self.device_bytes * MEMORY_FRACTION)


@dataclass(frozen=True)
class Sizes:
    dtype: Any
    slots: int  # for each sampler replica, like `cache_tokens`
    cache_tokens: int
    row_tokens: int  # a device's share of a micro-batch
    remat: bool  # for rows up to `row_tokens`; longer ones always have it

    @property
    def width(self) -> int:
        return jnp.dtype(self.dtype).itemsize


def logit_chunk(platform: str) -> int:
    return 128 if platform == "cpu" else 512


def round_row(tokens: int, row_tokens: int) -> int:
    """Up to whole blocks of attention."""
    unit = 256 if row_tokens >= 1024 else 32
    return -(-tokens // unit) * unit


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device, by what holds them.

    Arrays that outlive a program are counted exactly. Activations follow XLA's buffer assignment for GPUs.
    """

    config: Config
    architecture: Architecture
    hardware: Hardware
    training: bool = True

    def resident(self, sizes: Sizes) -> dict[str, int]:
        trained, frozen = (self._elements(self._names(kind), self._mesh) for kind in (True, False))
        if not self.training:
            return {"parameters": (trained + frozen) * sizes.width}
        return {
            "parameters": 4 * trained + sizes.width * frozen,
            "optimiser": 8 * trained,
            "reference": sizes.width * trained if self.config.loss.beta else 0,
        }

    def rollout(self, sizes: Sizes) -> dict[str, int]:
        model, ways, width = self.architecture, self.config.rollout.tensor, sizes.width
        replica = {"tensor": ways}
        shares_base = self._mesh["fsdp"] == 1 and self._mesh["tensor"] == ways
        copied = self._names(trained=True) + ([] if shares_base else self._names(trained=False))
        token = 2 * model.kv_heads * model.head_dim * width // ways
        cache = sizes.cache_tokens * model.layers * token

        # Splitting a weight anew holds it twice more, but that is over before the cache is made.
        placing = 2 * max(self._elements([name], replica) for name in copied) * width if ways > 1 else 0
        return self.resident(sizes) | {
            "sampler weights": self._elements(copied, replica) * width,
            "KV cache": cache,
            "stop table": 256 * model.vocabulary,
            "activations": max(self._sampling(sizes, token), placing - cache),
        }

    def update(self, sizes: Sizes) -> dict[str, int]:
        longest = round_row(self.config.agent.max_tokens, sizes.row_tokens)
        activations = max(
            self._activations(sizes, sizes.row_tokens, sizes.remat), self._activations(sizes, longest, True)
        )
        gradients = 4 * self._elements(self._names(trained=True), self._mesh)
        return self.resident(sizes) | {"gradients": gradients, "activations": activations}

    def peak(self, sizes: Sizes) -> int:
        return max(
            sum(self.rollout(sizes).values()), sum(self.update(sizes).values()) if self.training else 0
        )

    def fitting_sizes(self) -> Sizes:
        """The config's sizes, and for those that it leaves open, the fastest that fit."""
        config, on_cpu = self.config, self.hardware.platform == "cpu"
        longest, budget = config.agent.max_tokens, PLANNED_SHARE * self.hardware.device_bytes
        dtype = config.model.dtype if config.model.dtype != "auto" else "float32" if on_cpu else "bfloat16"
        if config.rollout.cache_tokens is not None and config.rollout.cache_tokens < longest:
            raise UserError(f"rollout.cache_tokens must hold one episode: agent.max_tokens is {longest}")
        check_replicas(config.rollout.tensor, self.architecture, self.hardware.devices // self.hardware.hosts)
        base = Sizes(jnp.dtype(dtype), 1, longest, 32, True)

        slots = [config.rollout.slots] if config.rollout.slots else [256, 192, 128, 96, 64, 48, 32, 16, 8, 4]
        options = [
            replace(
                base,
                slots=n,
                cache_tokens=config.rollout.cache_tokens or max(longest, n * min(longest, USUAL_CONTEXT)),
            )
            for n in slots
            if config.rollout.slots or not on_cpu or n <= 32
        ]
        base = next((sizes for sizes in options if sum(self.rollout(sizes).values()) <= budget), options[-1])

        # A row repeats its tree's ancestors, so short rows waste more than remat does.
        rows = [(row, remat) for remat in (False, True) for row in (6144 if on_cpu else 8192, 4096, 2048)]
        chosen = [
            (
                config.train.row_tokens or min(row, 4 * longest),
                remat if config.train.remat is None else config.train.remat,
            )
            for row, remat in rows
        ]
        options = [replace(base, row_tokens=round_row(row, row), remat=remat) for row, remat in chosen]
        if not on_cpu:  # where the longest context sets the peak anyway, shorter rows gain nothing
            budget = max(budget, sum(self.update(options[-1]).values()))
        return next((sizes for sizes in options if sum(self.update(sizes).values()) <= budget), options[-1])

    def check(self, sizes: Sizes) -> None:
        peak, hardware = self.peak(sizes), self.hardware
        if peak > hardware.usable_bytes:
            raise UserError(
                f"this needs about {peak / GIB:.1f} GiB on each of {hardware.devices} {hardware.platform} "
                f"device(s), which have {hardware.usable_bytes / GIB:.1f} GiB to use: add devices, set "
                "model.lora_rank or rollout.tensor, or lower agent.max_tokens; `plan` shows the details"
            )

    @property
    def _mesh(self) -> dict[str, int]:
        shape = mesh_shape(self.config.mesh, self.architecture, self.hardware.devices)
        return dict(zip(MESH_AXES, shape, strict=True))

    def _names(self, trained: bool) -> list[str]:
        return [name for name in self.architecture.axes() if self.architecture.is_trained(name) == trained]

    def _elements(self, names: Iterable[str], mesh: dict[str, int]) -> int:
        """One device's share of these weights."""
        axes, shapes = self.architecture.axes(), self.architecture.shapes()
        return sum(
            math.prod(shapes[name]) // math.prod(mesh.get(axis, 1) for axis in weight_spec(axes[name]))
            for name in names
        )

    def _layer_weights(self, mesh: dict[str, int]) -> int:
        return self._elements(filter(is_stacked, self.architecture.axes()), mesh) // self.architecture.layers

    def _sampling(self, sizes: Sizes, token: int) -> int:
        """All that `prefill` or `decode` holds besides its arguments. `token` is a layer's cache for one."""
        model, ways, width = self.architecture, self.config.rollout.tensor, sizes.width
        queries, keys = 2048, 1024  # the most that a sampler handles at once
        if self.hardware.platform == "cpu":  # an upper bound, as if no buffer were reused
            slot = 16 * model.vocabulary + keys * (2 * token + 8 * model.heads)
            return max(sizes.slots * slot, queries * 6 * model.mlp * width // ways)
        scores = keys * model.heads // ways * (4 + width)  # of one query
        decoding = sizes.slots * max(
            keys * token // math.gcd(sizes.slots, BAND_SLOTS) + scores, 12 * model.vocabulary
        )
        prefilling = queries * (scores + 2 * model.mlp * width // ways)
        # Under LoRA the layers stay stacked, and each is copied out in turn.
        sliced = self._layer_weights({"tensor": ways}) * width if model.lora_rank else 0
        return max(decoding, prefilling) + sliced

    def _activations(self, sizes: Sizes, tokens: int, remat: bool) -> int:
        """All that `accumulate` holds besides its arguments."""
        model, mesh, width = self.architecture, self._mesh, sizes.width
        ways, trained = mesh["tensor"], self._names(trained=True)
        attention = (2 * model.heads + 2 * model.kv_heads) * model.head_dim
        layer = tokens * (2 * model.embed + (attention + 2 * model.mlp) // ways) * width  # matmuls' results
        saved = model.layers * (tokens * model.embed * width if remat else layer)
        gradient = 4 * self._elements(trained, mesh)  # this micro-batch's, before it joins the sum
        logits = model.vocabulary // ways * logit_chunk(self.hardware.platform)
        # Every device holds a trained head whole along fsdp, with a chunk's gradient and their float32 sum.
        head = 0 if model.lora_rank else model.vocabulary // ways * model.embed * (2 * width + 4)
        if self.hardware.platform == "cpu":  # where XLA fuses less and reuses less
            return saved + gradient + max(head + 12 * logits, 3 * layer)

        # An all-gather wants its axis outermost, so XLA transposes the stacks that have it innermost.
        transposed = [name for name in trained if is_stacked(name) and model.axes()[name][-1] == "embed"]
        copies = 4 * self._elements(transposed, mesh) if mesh["fsdp"] > 1 else 0
        # A layer's results and its weights, and the gradients of both.
        backward = 2 * layer + (1 if model.lora_rank else 2) * self._layer_weights({"tensor": ways}) * width
        # The head is differentiated first, and then the layers.
        return saved + copies + max(head + 8 * logits, gradient + backward)
