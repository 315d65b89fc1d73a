"""Attention for a block of queries over keys that arrive in chunks, with a running softmax.

The number of chunks is a run-time value, so the work follows the live context and nothing recompiles.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

HIDDEN = -1e30  # finite, so that a chunk with no visible key cannot make a NaN
# For programs that attend over many queries: with AVX-512, `exp` takes half as long. Others ignore it.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}

Queries = Float[Array, "*batch queries dim"]
Chunk = tuple[
    Float[Array, "*batch keys dim"], Float[Array, "*batch keys dim"], Bool[Array, "*batch queries keys"]
]


def matmul(equation: str, left: Array, right: Array) -> Array:
    return jnp.einsum(equation, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def masked_scores(queries: Queries, keys: Array, visible: Array) -> Float[Array, "*batch queries keys"]:
    return jnp.where(visible, matmul("...qd,...kd->...qk", queries, keys) * queries.shape[-1] ** -0.5, HIDDEN)


def attend_chunks(queries: Queries, chunk: Callable[[Array], Chunk], count: Any) -> tuple[Queries, Array]:
    """The attended values over chunks 0 to `count`, and the log of each query's softmax denominator."""

    def add_chunk(index: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, total = running
        keys, values, visible = chunk(index)
        scores = masked_scores(queries, keys, visible)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = decay * total + matmul("...qk,...kd->...qd", weights, values)
        return new_peak, decay * mass + weights.sum(-1, keepdims=True), total

    # The mass starts at 1 for a block that has no chunks; the first visible key decays that to nothing.
    column = jnp.ones((*queries.shape[:-1], 1), jnp.float32)
    start = HIDDEN * column, column, jnp.zeros(queries.shape, jnp.float32)
    with jax.named_scope("attention"):
        peak, mass, total = jax.lax.fori_loop(0, count, add_chunk, start)
    return (total / mass).astype(queries.dtype), peak + jnp.log(mass)


def group_heads(x: Float[Array, "blocks tokens heads dim"], kv_heads: int) -> Array:
    """To (blocks, kv_heads, tokens * heads per KV head, dim): heads that share keys share a matmul."""
    blocks, tokens, _, dim = x.shape
    return x.reshape(blocks, tokens, kv_heads, -1, dim).swapaxes(1, 2).reshape(blocks, kv_heads, -1, dim)


def ungroup_heads(x: Float[Array, "blocks kv_heads queries dim"], tokens: int) -> Array:
    blocks, kv_heads, _, dim = x.shape
    return x.reshape(blocks, kv_heads, tokens, -1, dim).swapaxes(1, 2).reshape(blocks, tokens, -1, dim)
