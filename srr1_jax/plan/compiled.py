"""XLA's own account of each program: its memory, and its kernels in order."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
from jax.experimental import topologies

from srr1_jax.plan.hlo import Operation, parse
from srr1_jax.plan.programs import Program
from srr1_jax.plan.targets import Target, description
from srr1_jax.system.progress import Progress

COMPILERS = 4  # at once; each may take 3 GiB


class NotCompiled(Exception):
    """XLA gave no figures, for the reason in the message."""


class Compiled(NamedTuple):
    """What XLA reports of one program. Sizes are bytes on one device."""

    arguments: int
    activations: int  # temporaries, and results that do not take a donated argument's place
    operations: list[Operation]


def gpus(target: Target) -> Sequence[jax.Device]:
    """Devices to compile for. Those of a named card are descriptions, on which nothing can run."""
    hardware = target.hardware
    if hardware.platform.name != "gpu":
        raise NotCompiled(f"plan compiles for GPUs, and this is a {hardware.platform.name.upper()}")
    if not target.card:
        return jax.devices()
    layout = f"1x{hardware.hosts}x{hardware.devices // hardware.hosts}"
    try:
        return topologies.get_topology_desc(
            target.name, "cuda", target_config=description(target.card), topology=layout
        ).devices
    except NotImplementedError:
        raise NotCompiled("install the `cuda` extra for XLA's figures; it needs no GPU") from None


def compile_program(program: Program) -> Compiled:
    try:
        compiled = program.function.lower(*program.arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        raise NotCompiled(f"XLA failed on {program.name}: {str(error).splitlines()[0]}") from error
    memory = compiled.memory_analysis()
    made = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(memory.argument_size_in_bytes, made, parse(compiled.as_text()))


def compile_all(programs: Mapping[tuple, Program], compilers: int = COMPILERS) -> dict[tuple, Compiled]:
    compiled: dict[tuple, Compiled] = {}
    threads = ThreadPoolExecutor(min(compilers, os.cpu_count() or 1))
    try:
        with Progress("compiling", len(programs)) as progress:
            for key, result in zip(programs, threads.map(compile_program, programs.values()), strict=True):
                compiled[key] = result
                progress.update(len(compiled), programs[key].name)
    finally:
        threads.shutdown(cancel_futures=True)
    return compiled
