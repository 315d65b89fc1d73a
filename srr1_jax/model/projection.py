"""`x @ weight.T`. Accelerators get just that; on a CPU, the order of the operands matters a good deal."""

import math

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier  # keeps XLA from undoing an order
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from srr1_jax.platform import Platform


def project(
    platform: Platform,
    x: Float[Array, "*batch inputs"],
    weight: Float[Array, "outputs inputs"],
    dtype: DTypeLike | None = None,
) -> Float[Array, "*batch outputs"]:
    if math.prod(x.shape[:-1]) <= platform.few_tokens:
        product = jnp.dot(weight, _transposed(flat(x)), preferred_element_type=dtype)
        return barrier(product).T.reshape(*x.shape[:-1], -1)
    return (_in_order if platform.orders_matmuls else _multiply)(x, weight, dtype)


def _multiply(x: Array, weight: Array, dtype: DTypeLike | None) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)


def _backward(dtype: DTypeLike | None, saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    """A CPU transposes the first operand in memory. Making that the narrow one saves a fifth of the MLP.

    The logits, which alone have a `dtype`, come too few at a time for that to pay.
    """
    x, weight = saved
    d_y = barrier(d_y.astype(x.dtype))  # operands of two types would be multiplied in the wider
    if dtype is None and len(weight) > x.shape[-1]:
        return jnp.dot(d_y, weight), barrier(_transposed(flat(x)) @ flat(d_y)).T
    return jnp.dot(d_y, weight), jnp.einsum("to,ti->oi", flat(d_y), flat(x))


_in_order = jax.custom_vjp(_multiply, nondiff_argnums=(2,))
_in_order.defvjp(lambda x, weight, dtype: (_multiply(x, weight, dtype), (x, weight)), _backward)


def _transposed(x: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """In memory too. XLA multiplies bf16 in float32 if an operand is only marked as transposed."""
    return barrier(x.T[None])[0]


def flat(x: Float[Array, "*batch features"]) -> Float[Array, "tokens features"]:
    """Merges the leading axes. Do so before a sum: one of size 1 can slow a CPU's sum 100 times."""
    return x.reshape(-1, x.shape[-1])
