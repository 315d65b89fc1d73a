"""Attention over a tree in plain XLA.

A block of neighbouring tokens sees little but itself and its ancestors, so each block gathers just the keys
that it sees. The backward pass is written out, since JAX cannot reverse a loop of run-time length.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from srr1_jax.model.kernels import SAVED, Heads, Tree
from srr1_jax.model.kernels.arrays import Keys, PerKey, PerQuery, Queries
from srr1_jax.model.kernels.softmax import (
    attend_chunks,
    group_heads,
    matmul,
    mean_gradient,
    score_gradients,
    sees,
    ungroup_heads,
)
from srr1_jax.platform import Platform

Grouped = Float[Array, "blocks kv_heads grouped dim"]
ByHead = Float[Array, "kv_heads tokens dim"]


class QueryBlock(NamedTuple):
    """A block of neighbouring queries and the keys that they see, in chunks. A row's blocks are stacked."""

    queries: Int[Array, "*blocks grouped"]  # their places
    keys: Int[Array, "*blocks chunks chunk"]  # their indices in the row
    places: Int[Array, "*blocks chunks chunk"]
    ends: Int[Array, "*blocks chunks chunk"]
    chunks: Int[Array, "*blocks"]  # how many are in use


def _plan(platform: Platform, heads: Heads, asking: PerQuery, places: PerKey, ends: PerKey) -> QueryBlock:
    size, chunk = map(math.gcd, (len(asking), len(ends)), platform.tree_block, strict=True)

    def plan_block(queries: Array) -> QueryBlock:
        needed = sees(queries, places, ends).any(0)
        # Keys that are not needed fill the last chunk, and the mask hides them.
        keys = jnp.argsort(~needed, stable=True).reshape(-1, chunk)
        return QueryBlock(
            jnp.repeat(queries, heads.per_key), keys, places[keys], ends[keys], -(-needed.sum() // chunk)
        )

    return jax.vmap(plan_block)(asking.reshape(-1, size))


def _attend_row(_: Platform, blocks: QueryBlock, queries: Queries, keys: Keys, values: Keys) -> Queries:
    by_block = queries.reshape(len(blocks.chunks), -1, *queries.shape[1:])
    # Chunks are gathered by head. If each were transposed, a CPU would multiply bf16 in float32.
    by_head = keys.swapaxes(0, 1), values.swapaxes(0, 1)
    attended = _attend(group_heads(by_block, keys.shape[1]), *by_head, blocks)
    return ungroup_heads(attended, by_block.shape[1]).reshape(queries.shape)


def _at(keys: ByHead, block: QueryBlock, index: Array) -> tuple[Array, Array]:
    return jnp.arange(len(keys))[:, None], block.keys[index][None]


def _chunk(keys: ByHead, values: ByHead, block: QueryBlock, index: Array) -> tuple[Array, Array, Array]:
    at = _at(keys, block, index)
    return keys[at], values[at], sees(block.queries, block.places[index], block.ends[index])[None]


@jax.custom_vjp
def _attend(queries: Grouped, keys: ByHead, values: ByHead, blocks: QueryBlock) -> Grouped:
    return _forward(queries, keys, values, blocks)[0]


def _forward(queries: Grouped, keys: ByHead, values: ByHead, blocks: QueryBlock) -> tuple[Grouped, tuple]:
    def attend_block(inputs: tuple) -> tuple[Array, Array]:
        queries, block = inputs
        return attend_chunks(queries, lambda index: _chunk(keys, values, block, index), block.chunks)

    attended, log_mass = (checkpoint_name(x, SAVED) for x in jax.lax.map(attend_block, (queries, blocks)))
    return attended, (queries, keys, values, blocks, attended, log_mass)


def _backward(saved: tuple, d_attended: Grouped) -> tuple[Grouped, ByHead, ByHead, None]:
    all_queries, keys, values, blocks, attended, all_log_mass = saved

    def add_block(totals: tuple[Array, Array], inputs: tuple) -> tuple[tuple[Array, Array], Array]:
        queries, block, log_mass, d_out, d_mean = inputs

        def add_chunk(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_queries, d_keys, d_values = sums
            chunk, at = _chunk(keys, values, block, index), _at(keys, block, index)
            weights, d_scores = score_gradients(queries, chunk, log_mass, d_out, d_mean)
            return (
                d_queries + matmul("hqk,hkd->hqd", d_scores, chunk[0]),
                d_keys.at[at].add(matmul("hqk,hqd->hkd", d_scores, queries), unique_indices=True),
                d_values.at[at].add(matmul("hqk,hqd->hkd", weights, d_out), unique_indices=True),
            )

        sums = jax.lax.fori_loop(0, block.chunks, add_chunk, (jnp.zeros(queries.shape, jnp.float32), *totals))
        return sums[1:], sums[0].astype(queries.dtype)

    zeros = jnp.zeros(keys.shape, jnp.float32)
    inputs = all_queries, blocks, all_log_mass, d_attended, mean_gradient(attended, d_attended)
    (d_keys, d_values), d_queries = jax.lax.scan(add_block, (zeros, zeros), inputs)
    return d_queries, d_keys.astype(keys.dtype), d_values.astype(values.dtype), None


_attend.defvjp(_forward, _backward)
TREE = Tree(_plan, _attend_row)
