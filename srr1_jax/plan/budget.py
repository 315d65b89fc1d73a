"""The plan as plain data, which is also its JSON."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType

from srr1_jax.config import Config
from srr1_jax.model.fitting import fitting_sizes
from srr1_jax.model.jax_setup import hide_accelerators, start_jax
from srr1_jax.model.memory import Estimate
from srr1_jax.model.sharding import MESH_AXES, make_mesh, mesh_shape, replica_meshes
from srr1_jax.model.sizes import GIB, Hardware
from srr1_jax.plan.compiled import NotCompiled, compile_all, gpus
from srr1_jax.plan.programs import Programs
from srr1_jax.plan.remedies import remedies
from srr1_jax.plan.targets import Target
from srr1_jax.plan.timing import Timing
from srr1_jax.platform import platform_of
from srr1_jax.run.host_needs import checkpoint_bytes, disk, host_memory
from srr1_jax.run.stages import model_files
from srr1_jax.system.devices import rates_of


def make_plan(config: Config, target_name: str | None = None) -> dict[str, Any]:
    if target_name is None:
        start_jax(config.mesh)
        device = jax.local_devices()[0]
        rates = rates_of(device, platform_of(device).dtype_for(config.model.dtype))
        target = Target("this machine", Hardware.of(jax.devices(), platform_of(device)), rates)
    else:
        target = Target.named(target_name)
        hide_accelerators()
    files, platform = (
        model_files(config.model.path),
        target.hardware.platform.with_kernels(config.model.kernels),
    )
    hardware = replace(target.hardware, platform=platform)
    model, stated = files.architecture(config.model), files.json("config.json")
    model.check_length(config.agent.max_tokens)
    file_width = jnp.dtype(stated.get("dtype") or stated.get("torch_dtype") or "float32").itemsize
    estimate = Estimate(config, model, hardware)
    sizes, shape = fitting_sizes(estimate), mesh_shape(config.mesh, model, hardware.devices)

    meshes = (
        AbstractMesh(each, MESH_AXES, (AxisType.Auto,) * 3) for each in (shape, (1, 1, config.rollout.tensor))
    )
    programs = Programs(config, model, platform, sizes, *meshes)
    timing = Timing(programs, target.rates)
    try:
        mesh = make_mesh(config.mesh, model, gpus(target))
        replica = replica_meshes(config.rollout.tensor, model, mesh, mesh.devices.flat[0].process_index)[0]
        placed = Programs(config, model, platform, sizes, mesh, replica)
        compiled = compile_all({key: placed[key] for key in [*placed.largest(), *timing.programs()]})
        usages, why_estimated = [(placed[key], compiled[key]) for key in placed.largest()], None
    except NotCompiled as reason:
        compiled, usages, why_estimated = {}, [], str(reason)

    phases = {"rollout": estimate.rollout(sizes), "update": estimate.update(sizes)}
    # XLA sees only a program's arguments; the phase's other arrays stay on the device beside them.
    held = {phase: sum(parts.values()) - parts["activations"] for phase, parts in phases.items()}
    for phase in {program.phase for program, _ in usages}:
        phases[phase]["activations"] = max(usage.activations for each, usage in usages if each.phase == phase)
    peak, estimated = max(sum(parts.values()) for parts in phases.values()), estimate.peak(sizes)
    fits = max(peak, estimated) <= hardware.usable_bytes  # `train` goes by the estimate

    return {
        "target": target.name,
        "source": "xla" if usages else "estimate",
        "why_estimated": why_estimated,
        "fits": fits,
        **timing.estimate(compiled),
        "peak_gib": _gib(peak),
        "estimate_gib": _gib(estimated),
        "usable_gib": _gib(hardware.usable_bytes),
        "device_gib": _gib(hardware.device_bytes),
        "platform": platform.name,
        "kernels": "plain" if platform.kernels == "plain" else "fused",
        "devices": hardware.devices,
        "hosts": hardware.hosts,
        "mesh": dict(zip(MESH_AXES, shape, strict=True)),
        "samplers": hardware.devices // config.rollout.tensor,
        "sizes": vars(sizes) | {"dtype": str(sizes.dtype), "max_tokens": config.agent.max_tokens},
        "rollout_gib": _with_total(phases["rollout"]),
        "update_gib": _with_total(phases["update"]),
        "programs_gib": {
            program.name: {
                "arguments": _gib(usage.arguments),
                "activations": _gib(usage.activations),
                "beside it": _gib(max(0, held[program.phase] - usage.arguments)),
                "total": _gib(held[program.phase] + usage.activations),
            }
            for program, usage in usages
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
