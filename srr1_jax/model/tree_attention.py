"""Attention over a forest numbered depth first: i sees j when places[j] <= places[i] < ends[j].

A block of neighbouring tokens sees little but itself and its ancestors, so each block gathers just the keys
that it sees. The backward pass is written out, since JAX cannot reverse a loop of run-time length.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from srr1_jax.model.attention import Chunk, attend_chunks, group_heads, masked_scores, matmul, ungroup_heads
from srr1_jax.model.decoder import Attend
from srr1_jax.model.sharding import ROW_AXES

Grouped = Float[Array, "blocks kv_heads queries dim"]
Keys = Float[Array, "tokens kv_heads dim"]


class Block(NamedTuple):
    """Where a block's queries stand, and which keys they need. Stacked, it describes a row."""

    queries: Int[Array, " queries"]
    keys: Int[Array, "chunks keys"]  # where they stand in the row
    places: Int[Array, "chunks keys"]
    ends: Int[Array, "chunks keys"]
    chunks: Int[Array, ""]


def block_sizes(mesh: Mesh) -> tuple[int, int]:
    """Queries and keys at a time: what stays in a CPU's cache, or what keeps an accelerator busy."""
    return (128, 256) if mesh.devices.flat[0].platform == "cpu" else (512, 1024)


def tree_attention(
    asking: Int[Array, "rows queries"],
    places: Int[Array, "rows tokens"],
    ends: Int[Array, "rows tokens"],
    mesh: Mesh,
    heads_per_key: int,
) -> Attend:
    """For queries at the places `asking`. Each device loops over its own row and heads, on its own."""
    size, chunk = map(math.gcd, (asking.shape[1], ends.shape[1]), block_sizes(mesh))
    blocks = jax.vmap(partial(_plan_blocks, size, chunk, heads_per_key))(asking, places, ends)
    heads = PartitionSpec(ROW_AXES, None, "tensor")

    @jax.shard_map(
        mesh=mesh, in_specs=(heads,) * 3 + (PartitionSpec(ROW_AXES),), out_specs=heads, check_vma=False
    )
    def attend_row(*row: Any) -> Array:
        queries, keys, values, blocks = jax.tree.map(lambda array: array[0], row)
        grouped = group_heads(queries.reshape(-1, size, *queries.shape[1:]), keys.shape[1])
        return ungroup_heads(_attend(grouped, keys, values, blocks), size).reshape(1, *queries.shape)

    return lambda cache, _, queries, keys, values: (attend_row(queries, keys, values, blocks), cache)


def _sees(queries: Array, places: Array, ends: Array) -> Bool[Array, "queries keys"]:
    return (places[None] <= queries[:, None]) & (queries[:, None] < ends[None])


def _plan_blocks(
    size: int, chunk: int, heads_per_key: int, asking: Array, places: Array, ends: Array
) -> Block:
    def plan(queries: Array) -> Block:
        needed = _sees(queries, places, ends).any(0)
        # The rest fill the last chunk, and the mask hides them.
        keys = jnp.argsort(~needed, stable=True).reshape(-1, chunk)
        return Block(
            jnp.repeat(queries, heads_per_key), keys, places[keys], ends[keys], -(-needed.sum() // chunk)
        )

    return jax.vmap(plan)(asking.reshape(-1, size))


def _chunk(keys: Keys, values: Keys, block: Block, index: Array) -> Chunk:
    wanted, visible = block.keys[index], _sees(block.queries, block.places[index], block.ends[index])[None]
    return keys[wanted].swapaxes(0, 1), values[wanted].swapaxes(0, 1), visible


@jax.custom_vjp
def _attend(queries: Grouped, keys: Keys, values: Keys, blocks: Block) -> Grouped:
    return _forward(queries, keys, values, blocks)[0]


def _forward(queries: Grouped, keys: Keys, values: Keys, blocks: Block) -> tuple[Grouped, tuple]:
    def attend_block(inputs: tuple[Array, Block]) -> tuple[Array, Array]:
        queries, block = inputs
        return attend_chunks(queries, lambda index: _chunk(keys, values, block, index), block.chunks)

    attended, log_mass = (
        checkpoint_name(x, "attention") for x in jax.lax.map(attend_block, (queries, blocks))
    )
    return attended, (queries, keys, values, blocks, attended, log_mass)


@jax.named_scope("attention")
def _backward(saved: tuple, d_attended: Grouped) -> tuple[Grouped, Keys, Keys, None]:
    all_queries, keys, values, blocks, attended, all_log_mass = saved
    scale = keys.shape[-1] ** -0.5

    def add_block(totals: tuple[Array, Array], inputs: tuple) -> tuple[tuple[Array, Array], Array]:
        queries, block, log_mass, d_out, d_mean = inputs

        def add_chunk(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_queries, d_keys, d_values = sums
            chunk_keys, chunk_values, visible = _chunk(keys, values, block, index)
            weights = jnp.exp(masked_scores(queries, chunk_keys, visible) - log_mass)
            d_scores = weights * (matmul("hqd,hkd->hqk", d_out, chunk_values) - d_mean) * scale
            wanted = block.keys[index]
            return (
                d_queries + matmul("hqk,hkd->hqd", d_scores, chunk_keys),
                d_keys.at[wanted].add(matmul("hqk,hqd->khd", d_scores, queries), unique_indices=True),
                d_values.at[wanted].add(matmul("hqk,hqd->khd", weights, d_out), unique_indices=True),
            )

        sums = jax.lax.fori_loop(0, block.chunks, add_chunk, (jnp.zeros(queries.shape, jnp.float32), *totals))
        return sums[1:], sums[0].astype(queries.dtype)

    d_means = jnp.sum(d_attended.astype(jnp.float32) * attended, -1, keepdims=True)
    zeros = jnp.zeros(keys.shape, jnp.float32)
    (d_keys, d_values), d_queries = jax.lax.scan(
        add_block, (zeros, zeros), (all_queries, blocks, all_log_mass, d_attended, d_means)
    )
    return d_queries, d_keys.astype(keys.dtype), d_values.astype(values.dtype), None


_attend.defvjp(_forward, _backward)
