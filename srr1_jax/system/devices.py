"""The GPU cards and TPU chips that are known by name, and the rates at which they are assumed to work."""

import timeit
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from srr1_jax.platform import platform_of


class Rates(NamedTuple):
    """What one device sustains in bf16, in FLOP/s and bytes a second."""

    peak: float  # the data sheet's matmul rate, which no program reaches
    matmul: float
    attention: float  # in a fused kernel
    memory: float
    links: float  # to other devices

    @classmethod
    def assumed(cls, tflops: float, gb_per_second: float, links: float) -> Rates:
        """A data sheet's figures, scaled down to about the shares of theirs that an A100 and H100 reach."""
        return cls(tflops * 1e12, tflops * 0.65e12, tflops * 0.35e12, gb_per_second * 0.8e9, links * 1e9)


class Card(NamedTuple):
    name: str  # as CUDA reports it
    gib: float  # what CUDA offers, which is less than the box says
    capability: tuple[int, int]
    multiprocessors: int
    tflops: float  # dense bf16
    gb_per_second: float
    links: float = 15  # GB/s that a collective sustains; this is PCIe's
    ghz: float = 1.7
    l2_mib: int = 40
    sustained: tuple[float, float, float] | None = None  # matmul and attention TFLOP/s, and memory GB/s

    @property
    def rates(self) -> Rates:
        rates = Rates.assumed(self.tflops, self.gb_per_second, self.links)
        if not self.sustained:
            return rates
        matmul, attention, memory = self.sustained
        return rates._replace(matmul=matmul * 1e12, attention=attention * 1e12, memory=memory * 1e9)


class Chip(NamedTuple):
    names: tuple[str, ...]  # as JAX reports it
    gib: float  # what the runtime leaves
    rates: Rates
    counted_as: int  # the older slices are named after their cores, of which a chip has two


A100, H100 = (220, 130, 1650), (620, 300, 2750)
CARDS = {
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 39.3, (8, 0), 108, 312, 1555, 200, 1.41, 40, (220, 130, 1260)),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", 79.2, (8, 0), 108, 312, 2039, 200, 1.41, 40, A100),
    "a100-80gb-pcie": Card("NVIDIA A100 80GB PCIe", 79.2, (8, 0), 108, 312, 1935, 15, 1.41, 40),
    "h100-80gb": Card("NVIDIA H100 80GB HBM3", 79.1, (9, 0), 132, 989, 3352, 330, 1.98, 50, H100),
    "h100-80gb-pcie": Card("NVIDIA H100 PCIe", 79.1, (9, 0), 114, 756, 2000, 30, 1.75, 50),
    "h200": Card("NVIDIA H200", 139.7, (9, 0), 132, 989, 4800, 330, 1.98, 60, (620, 300, 3900)),
    "b200": Card("NVIDIA B200", 178.3, (10, 0), 148, 2250, 7700, 660, 1.96, 126),
    "a6000": Card("NVIDIA RTX A6000", 47.4, (8, 6), 84, 155, 768, 15, 1.80, 6),
    "l40s": Card("NVIDIA L40S", 44.3, (8, 9), 142, 362, 864, 15, 2.52, 96),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", 23.6, (8, 6), 82, 71, 936, 12, 1.70, 6),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", 23.6, (8, 9), 128, 165, 1008, 12, 2.52, 72, (145, 75, 880)),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", 31.3, (12, 0), 170, 209, 1792, 24, 2.41, 96),
    "a10": Card("NVIDIA A10", 21.9, (8, 6), 72, 125, 600, 15, 1.70, 6),
    "l4": Card("NVIDIA L4", 21.9, (8, 9), 58, 121, 300, 15, 2.04, 48),
}
CHIPS = {
    "v4": Chip(("TPU v4",), 30.75, Rates.assumed(275, 1200, 130), 2),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 15.75, Rates.assumed(197, 819, 90), 1),
    "v5p": Chip(("TPU v5", "TPU v5p"), 95.7, Rates.assumed(459, 2765, 260), 2),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 31.25, Rates.assumed(918, 1640, 180), 1),
}


def known_device(device: jax.Device) -> Card | Chip | None:
    cards = [card for card in CARDS.values() if device.device_kind == card.name]
    chips = [chip for chip in CHIPS.values() if device.device_kind in chip.names]
    return cards[0] if cards else next(iter(chips), None)


@cache
def rates_of(device: jax.Device, dtype: DTypeLike) -> Rates:
    """The rates of a device at hand: from the tables if it is in them, and else measured in `dtype`."""
    if known := known_device(device):
        return known.rates
    platform = platform_of(device)
    matmul = matmul_rate(device, dtype)
    long = jax.device_put(np.ones(platform.timed_floats, np.float32), device)
    memory = 2 * long.nbytes / _fastest(jax.jit(jnp.negative), long)
    return Rates(matmul, matmul, matmul / 2, memory, platform.links or memory)


def matmul_rate(device: jax.Device, dtype: DTypeLike) -> float:
    """FLOP/s in the fastest of several products of large square matrices."""
    size = platform_of(device).timed_matrix
    square = jax.device_put(np.random.default_rng(0).random((size, size), np.float32), device).astype(dtype)
    return 2 * size**3 / _fastest(jax.jit(jnp.matmul), square, square)


def _fastest(function: Callable[..., jax.Array], *arguments: jax.Array) -> float:
    return min(timeit.repeat(lambda: function(*arguments).block_until_ready(), number=1, repeat=8))
