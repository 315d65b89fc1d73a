"""The blocks that a fused kernel visits. `plan` counts them with these functions too, on NumPy arrays."""

from typing import Any

import jax.numpy as jnp

from srr1_jax.model.kernels import Heads


def block_size(heads: Heads) -> int:
    """Tokens at a time on a GPU, such that a backward kernel's blocks fit the smallest shared memory."""
    return 64 if heads.dim * jnp.dtype(heads.dtype).itemsize <= 256 else 32


def blocks_seen(asking: Any, places: Any, ends: Any, block: int) -> Any:
    """For each block of queries and each block of keys, whether a query may see one of the keys."""
    asking, places, ends = (x.reshape(-1, block) for x in (asking, places, ends))
    return (places.min(1)[None] <= asking.max(1)[:, None]) & (asking.min(1)[:, None] < ends.max(1)[None])
