"""The device mesh, and the one table from the weights' axes to the mesh's."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from srr1_jax.config import MeshConfig
from srr1_jax.errors import UserError
from srr1_jax.model.architecture import Architecture

MESH_AXES = ("data", "fsdp", "tensor")
ROW_AXES = ("data", "fsdp")  # a micro-batch has one row for each place along these
SPLIT_BY = {"embed": "fsdp", "heads": "tensor", "kv_heads": "tensor", "mlp": "tensor", "vocabulary": "tensor"}


def weight_spec(axes: Sequence[str], *, gathered: bool = False) -> PartitionSpec:
    """How a weight is stored or, `gathered`, how it is multiplied: whole along `fsdp`."""
    split = [SPLIT_BY.get(axis) for axis in axes]
    return PartitionSpec(*(None if gathered and axis == "fsdp" else axis for axis in split))


def sharding_on(mesh: Mesh, spec: PartitionSpec) -> NamedSharding:
    """Spelled as `jit` spells its outputs' shardings, or feeding an output back in would compile again."""
    axes = [axis if axis and mesh.shape[axis] > 1 else None for axis in spec]
    while axes and axes[-1] is None:
        axes.pop()
    return NamedSharding(mesh, PartitionSpec(*axes))


def zeros_like(tree: Any) -> Any:
    """Made where they lie. `jnp.zeros(device=...)` would fill them on the first device and then move them."""
    return jax.tree.map(lambda like: _zeros(like.shape, like.dtype, like.sharding)(), tree)


@cache
def _zeros(shape: tuple[int, ...], dtype: Any, sharding: NamedSharding) -> Any:
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding)


def constrain(array: jax.Array, mesh: Mesh, *axes: Any) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*axes)))


def mesh_rows(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)


def mesh_shape(config: MeshConfig, architecture: Architecture, devices: int) -> tuple[int, int, int]:
    """The sizes of data, fsdp and tensor. Those left open go to `fsdp`, as far as the model divides."""
    _check_tensor("mesh.tensor", config.tensor, architecture)
    free = max(1, devices // (config.tensor * (config.data or 1)))
    fsdp = config.fsdp or (free if config.data else math.gcd(free, architecture.embed))
    data = config.data or max(1, devices // (config.tensor * fsdp))
    if data * fsdp * config.tensor != devices:
        raise UserError(
            f"mesh.data={data}, mesh.fsdp={fsdp} and mesh.tensor={config.tensor} need "
            f"{data * fsdp * config.tensor} devices, but there are {devices}"
        )
    if architecture.embed % fsdp:
        raise UserError(f"mesh.fsdp={fsdp} does not divide the model's hidden size, {architecture.embed}")
    return data, fsdp, config.tensor


def by_host(devices: Sequence[Any]) -> list[Any]:
    return sorted(devices, key=lambda device: (device.process_index, device.id))


def make_mesh(config: MeshConfig, architecture: Architecture, devices: Sequence[Any]) -> Mesh:
    """On a TPU, neighbours along an axis are neighbours on its links. Other devices stay in order."""
    shape = mesh_shape(config, architecture, len(devices))
    return Mesh(
        mesh_utils.create_device_mesh(shape, by_host(devices), allow_split_physical_axes=True), MESH_AXES
    )


def replica_meshes(tensor: int, architecture: Architecture, mesh: Mesh, host: int) -> list[Mesh]:
    """One host's devices as independent samplers, each holding the model split `tensor` ways."""
    devices = by_host([device for device in mesh.devices.flat if device.process_index == host])
    check_replicas(tensor, architecture, len(devices))
    return [Mesh(replica, MESH_AXES) for replica in np.reshape(devices, (-1, 1, 1, tensor))]


def check_replicas(tensor: int, architecture: Architecture, devices: int) -> None:
    _check_tensor("rollout.tensor", tensor, architecture)
    if devices % tensor:
        raise UserError(f"rollout.tensor={tensor} does not divide a host's {devices} devices")


def _check_tensor(setting: str, ways: int, architecture: Architecture) -> None:
    sizes = {
        "KV heads": architecture.kv_heads,
        "MLP": architecture.mlp,
        "vocabulary": architecture.vocabulary,
    }
    for part, size in sizes.items():
        if size % ways:
            raise UserError(f"{setting}={ways} does not divide the model's {part} ({size})")
