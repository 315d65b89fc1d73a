"""The plan as plain data, which is also its JSON."""

from collections import namedtuple
from typing import Any

import jax
import jax.numpy as jnp

from srr1_jax.config import Config
from srr1_jax.devices import rates_of
from srr1_jax.hosts import start_jax
from srr1_jax.memory import GIB, Estimate, Hardware
from srr1_jax.model.folder import ModelFiles
from srr1_jax.model.sharding import MESH_AXES, mesh_shape
from srr1_jax.plan.compiled import NotCompiled, compile_all, gpus, hide_accelerators
from srr1_jax.plan.host import checkpoint_bytes, disk, host_memory
from srr1_jax.plan.programs import programs
from srr1_jax.plan.remedies import remedies
from srr1_jax.plan.targets import Target
from srr1_jax.plan.timing import step_seconds

Usage = namedtuple("Usage", "name phase arguments activations")


def make_plan(config: Config, target_name: str | None = None) -> dict[str, Any]:
    if target_name is None:
        start_jax(config.mesh)
        target = Target("this machine", Hardware.of(jax.devices()), rates_of(jax.local_devices()[0]))
    else:
        target = Target.named(target_name)
        hide_accelerators()
    files, hardware = ModelFiles.read(config.model.path), target.hardware
    model, stated = files.architecture(config.model), files.json("config.json")
    file_width = jnp.dtype(stated.get("dtype") or stated.get("torch_dtype") or "float32").itemsize
    estimate = Estimate(config, model, hardware)
    sizes = estimate.fitting_sizes()

    phases = {"rollout": estimate.rollout(sizes), "update": estimate.update(sizes)}
    try:
        listed = {(p.name,): p for p in programs(config, model, sizes, gpus(target))}
        compiled, why_estimated = compile_all(listed), None
        usages = [Usage(*listed[key][:2], *each[:2]) for key, each in compiled.items()]
        seconds = step_seconds(config, sizes, target, listed, compiled)
    except NotCompiled as reason:
        usages, why_estimated, seconds = [], str(reason), {}
    # XLA sees only a program's arguments; the phase's other arrays stay on the device beside them.
    held = {phase: sum(parts.values()) - parts["activations"] for phase, parts in phases.items()}
    for phase in {usage.phase for usage in usages}:
        phases[phase]["activations"] = max(usage.activations for usage in usages if usage.phase == phase)
    peak, estimated = max(sum(parts.values()) for parts in phases.values()), estimate.peak(sizes)
    fits = max(peak, estimated) <= hardware.usable_bytes  # `train` goes by the estimate

    return {
        "target": target.name,
        "source": "xla" if usages else "estimate",
        "why_estimated": why_estimated,
        "fits": fits,
        **seconds,
        "peak_gib": _gib(peak),
        "estimate_gib": _gib(estimated),
        "usable_gib": _gib(hardware.usable_bytes),
        "device_gib": _gib(hardware.device_bytes),
        "platform": hardware.platform,
        "devices": hardware.devices,
        "hosts": hardware.hosts,
        "mesh": dict(zip(MESH_AXES, mesh_shape(config.mesh, model, hardware.devices), strict=True)),
        "samplers": hardware.devices // config.rollout.tensor,
        "sizes": vars(sizes) | {"dtype": str(sizes.dtype), "max_tokens": config.agent.max_tokens},
        "rollout_gib": _with_total(phases["rollout"]),
        "update_gib": _with_total(phases["update"]),
        "programs_gib": {
            usage.name: {
                "arguments": _gib(usage.arguments),
                "activations": _gib(usage.activations),
                "beside it": _gib(max(0, held[usage.phase] - usage.arguments)),
                "total": _gib(held[usage.phase] + usage.activations),
            }
            for usage in usages
        },
        "host_gib": _with_total(host_memory(config, model, hardware.hosts, file_width)),
        "disk_gib": _with_total(disk(config, model, file_width)),
        "checkpoint_gib": _gib(checkpoint_bytes(model)),
        "remedies": [
            {"settings": settings, "estimate_gib": _gib(size)}
            for settings, size in ([] if fits else remedies(estimate))
            if settings
        ],
    }


def _gib(size: int) -> float:
    return round(size / GIB, 2)


def _with_total(parts: dict[str, int]) -> dict[str, float]:
    return {name: _gib(size) for name, size in (parts | {"total": sum(parts.values())}).items()}
