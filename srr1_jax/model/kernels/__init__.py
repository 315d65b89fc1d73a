"""Attention on one device, in three versions: `plain` XLA, `triton` for GPUs, and `tpu`.

Each module has a `TREE` and a `PAGED`. `model/attention.py` spreads them over a mesh.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from srr1_jax.platform import Platform

PAGE = 16  # tokens; a request recomputes what it shares with others only within its last page
NOWHERE = 2**30  # past every page and every position
SAVED = "attention"  # the name under which a layer keeps attention's results for the backward pass


class Tree(NamedTuple):
    """Attention over a forest numbered depth first: place i sees j when places[j] <= i < ends[j]."""

    plan: Callable  # (platform, heads, asking, places, ends) -> what all layers share
    attend: Callable  # (platform, plan, queries, keys, values) -> attended; differentiable


class Paged(NamedTuple):
    """Attention over a pool of pages, which each row names through its table."""

    shapes: Callable  # (layers, pages, heads) -> the shapes of the pool's arrays
    spec: PartitionSpec  # how those are split by heads
    write: Callable  # (pool, layer, pages, offsets, keys, values) -> pool
    plan: Callable  # (platform, heads, tables, lengths) -> what all layers share
    attend: Callable  # (platform, plan, pool, layer, queries) -> attended


class Heads(NamedTuple):
    per_key: int  # query heads that share a KV head
    keys: int
    dim: int
    dtype: Any


def kernels_of(platform: Platform) -> tuple[Tree, Paged]:
    """Imported on demand, since Pallas takes a second to load."""
    module = import_module(f"{__name__}.{platform.kernels}")
    return module.TREE, module.PAGED
