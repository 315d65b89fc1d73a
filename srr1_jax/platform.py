"""Every choice that differs between CPUs, GPUs and TPUs, as one value that a test can pick on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from types import MethodType
from typing import Literal, cast

import jax
from jax.stages import Wrapped

MEMORY_FRACTION = 0.9  # JAX takes 75% of a card unless told before its back end starts
XlaOptions = tuple[tuple[str, str | int], ...]


@dataclass(frozen=True)
class Platform:
    name: Literal["cpu", "gpu", "tpu"]
    dtype: str  # what `model.dtype=auto` means
    kernels: Literal["plain", "triton", "tpu"]  # the module of `model/kernels` that computes attention
    interpreted: bool  # a CPU runs the fused kernels' code in an interpreter
    orders_matmuls: bool  # whether the order of a matmul's operands is worth choosing
    few_tokens: int  # up to this many, a matmul is nearly twice as fast with the weight as its first operand
    # Whether taking a layer out of a stack copies it. If so, layers are held apart wherever memory allows.
    unrolls: bool
    rounds_float32: bool  # whether matmuls take float32 as TF32 or bf16 unless told not to
    reuses_buffers: bool  # whether XLA fuses and reuses as much as it does on a GPU
    shares_cache: bool  # whether several hosts can use the default compilation cache
    caches_tuning: bool  # whether XLA also writes the kernels that it has tuned to that cache
    allocator_share: float  # of a device's memory, which JAX's allocator reports as its limit

    # Measuring a device that `system/devices.py` does not list
    timed_matrix: int  # the side of the square matrices that are multiplied
    timed_floats: int  # the length of the array that is read and written
    links: float | None  # bytes a second assumed between devices; None where they share their memory

    # The update, whose terms `training/tree.py` explains
    row_tokens: tuple[int, ...]  # the sizes of a row to choose from, the fastest first
    update_share: float  # the share of a device's memory that automatic sizes aim to fill
    logit_chunk: int  # tokens whose logits are computed at a time
    tree_block: tuple[int, int]  # queries and keys at a time, in plain attention
    pins_layouts: bool  # whether gradients are held row-major after a collective
    update_options: XlaOptions

    # The sampler, whose terms `rollout/sampler.py` explains
    most_slots: int  # sequences that are decoded at once, unless the config says otherwise
    decode_sizes: tuple[int, ...]  # smaller batches, for when few sequences are left
    piece: int  # tokens in a row of a prefill; on average, half of a request's last row is padding
    prefill_sizes: tuple[int, ...]  # in rows
    prefill_filled: float  # the share of a size that must be in use for it to be chosen
    mixes: bool  # whether slots decode inside prefill batches
    band_slots: int  # in plain attention, slots that attend together and so read a shared prefix once
    page_chunk: int  # the keys that such a band takes at a time
    bands_at_once: bool  # whether all bands attend in one batch, or one after another
    prefill_options: XlaOptions
    decode_options: XlaOptions

    def dtype_for(self, setting: str) -> str:
        """What `model.dtype` asks for on this platform."""
        return self.dtype if setting == "auto" else setting

    def with_kernels(self, setting: str) -> Platform:
        """This platform with the kernels that `model.kernels` asks for: `auto`, `fused` or `plain`."""
        if setting == "fused":
            return replace(self, kernels="tpu" if self.name == "tpu" else "triton")
        return self if setting == "auto" else replace(self, kernels="plain")


WIDE_VECTORS = (("xla_cpu_prefer_vector_width", 512),)  # with AVX-512, `exp` takes half as long
# XLA's own rematerialisation counts the donated cache twice, warns, and may recompute for nothing.
NO_REMAT = (("xla_disable_hlo_passes", "rematerialization"),)
# XLA would join matmuls that share an input, and copy their weights together at every call.
NO_MERGING = (("xla_gpu_dot_merger_threshold_mb", 0),)
# Gradients cross the mesh beside other work, and a layer's four may be under way at once.
OVERLAP = (
    ("xla_gpu_enable_latency_hiding_scheduler", True),
    ("xla_gpu_experimental_parallel_collective_overlap_limit", 4),
)

CPU = Platform(
    name="cpu",
    dtype="float32",
    kernels="plain",
    interpreted=True,
    orders_matmuls=True,
    few_tokens=64,
    unrolls=False,
    rounds_float32=False,
    reuses_buffers=False,
    shares_cache=False,  # hosts can hang in a collective once the first finds its program in the cache
    caches_tuning=False,
    allocator_share=1.0,
    timed_matrix=1536,
    timed_floats=2**23,
    links=None,
    row_tokens=(6144, 4096, 2048),
    update_share=0.8,
    logit_chunk=128,
    tree_block=(128, 256),  # what stays in the processor's cache
    pins_layouts=False,
    update_options=WIDE_VECTORS,
    most_slots=32,
    decode_sizes=(4, 8, 16),
    piece=32,
    prefill_sizes=(1, 4, 16),
    prefill_filled=0.75,
    mixes=False,
    band_slots=2,  # each slot meets all the band's keys, which a CPU cannot hide behind its reads
    page_chunk=256,
    bands_at_once=False,
    prefill_options=WIDE_VECTORS,
    decode_options=(),
)
GPU = Platform(
    name="gpu",
    dtype="bfloat16",
    kernels="triton",
    interpreted=False,
    orders_matmuls=False,
    few_tokens=0,
    unrolls=True,
    rounds_float32=True,
    reuses_buffers=True,
    # Only the first host writes it, yet hosts tune kernels together: one that found a program in its own
    # cache would leave the others waiting.
    shares_cache=False,
    caches_tuning=True,
    allocator_share=MEMORY_FRACTION,
    timed_matrix=8192,
    timed_floats=2**27,
    links=15e9,
    row_tokens=(6144, 4096, 2048),
    update_share=0.85,
    logit_chunk=512,
    tree_block=(512, 1024),
    pins_layouts=True,
    update_options=OVERLAP + NO_MERGING,
    most_slots=256,
    decode_sizes=(32, 64, 128),
    piece=16,
    prefill_sizes=(16, 32, 64, 128),
    prefill_filled=1.0,
    mixes=True,
    band_slots=8,
    page_chunk=1024,
    bands_at_once=True,
    prefill_options=NO_REMAT + NO_MERGING,
    decode_options=NO_REMAT + NO_MERGING,
)
TPU = replace(
    GPU,
    name="tpu",
    kernels="tpu",
    update_share=0.8,
    unrolls=False,
    shares_cache=True,
    caches_tuning=False,
    allocator_share=1.0,
    pins_layouts=False,
    update_options=(),
    prefill_options=(),
    decode_options=(),
)
PLATFORMS: dict[str, Platform] = {platform.name: platform for platform in (CPU, GPU, TPU)}


def platform_of(device: jax.Device) -> Platform:
    return PLATFORMS[device.platform]


def program(options: str, **settings: object) -> Callable[[Callable], Wrapped]:
    """Jits a method with `jax.jit`'s `settings`, and the XLA options in the field `options` of its platform.

    `self` must be frozen. It is a constant of the program, so equal objects share one compiled program.
    """

    def decorate(method: Callable) -> Wrapped:
        def jitted(self: object) -> Wrapped:
            chosen = dict(attrgetter(f"platform.{options}")(self))
            jit: Callable[..., Wrapped] = jax.jit
            return jit(MethodType(method, self), compiler_options=chosen, **settings)

        return cast(Wrapped, property(cache(jitted), doc=method.__doc__))

    return decorate
