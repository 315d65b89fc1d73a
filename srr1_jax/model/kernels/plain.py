"""Attention in plain XLA: the CPU's path, and the reference for the fused kernels."""

from srr1_jax.model.kernels.plain_paged import PAGED
from srr1_jax.model.kernels.plain_tree import TREE

__all__ = ["PAGED", "TREE"]
