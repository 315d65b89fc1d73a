"""Starting JAX: its share of memory, the other hosts, and the cache of compiled programs."""

import gc
import math
import os
import warnings
from pathlib import Path

import jax

from srr1_jax.config import MeshConfig
from srr1_jax.errors import UserError
from srr1_jax.platform import MEMORY_FRACTION, Platform, platform_of
from srr1_jax.system.cache import cache_directory, free_bytes
from srr1_jax.system.hosts import on_each_host
from srr1_jax.system.progress import say

HEARTBEAT_SECONDS = 60
ROOM_FOR_PROGRAMS = 256 << 20  # bytes; JAX never replaces a compiled program that a full disk cut short
WORTH_KEEPING = 0.1  # seconds of compiling; each weight is laid out by a program that takes a few tenths
MOST_MAPPINGS = 30_000  # of memory; Linux allows a process 65,530, and one run adds about 10,000
NVIDIA, GOOGLE, DISPLAY = "0x10de", "0x1ae0", "0x03"  # PCI's vendors, and its class of graphics cards
# The device ids of TPUs. Google's network cards are not among them.
TPUS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


def start_jax(config: MeshConfig) -> None:
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
    if not _has_driver():  # asked for its version, the CUPTI that PyTorch installs would crash the process
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    _unload_earlier_programs()
    _join_hosts(config)
    platform = platform_of(jax.local_devices()[0])
    if platform.name == "cpu" and not jax.config.values["jax_platforms"] and (cure := unused_accelerator()):
        raise UserError(f"{cure}; or set JAX_PLATFORMS=cpu to run on the CPU")
    if not jax.config.values["jax_compilation_cache_dir"] and (
        platform.shares_cache or jax.process_count() == 1
    ):
        _keep_programs(cache_directory("compiled"), platform)
    on_each_host(lambda: None)  # connecting has a time limit, so do it before any host is busy for long


def _unload_earlier_programs() -> None:
    """A CPU maps each kernel apart, and XLA aborts at the system's limit, which a sweep would reach."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()


def _keep_programs(folder: Path, platform: Platform) -> None:
    """Caches compiled programs in `folder`. If it cannot be written it is still read, and nothing fails."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", WORTH_KEEPING)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    if free_bytes(folder) < ROOM_FOR_PROGRAMS:
        say(f"{folder} is read-only or nearly full; to keep compiled programs, set SRR1_CACHE to another.")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
        if platform.caches_tuning:
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def hide_accelerators() -> None:
    """Keeps JAX, not yet started, on the CPU. Else it would take a GPU, or ask the cloud about a TPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jax.config.update("jax_platforms", "cpu")


def unused_accelerator(root: Path = Path("/")) -> str | None:
    """Says what to install if this machine has a GPU or TPU. Without a driver, only PCI shows one."""
    cards = [
        [(folder / field).read_text().strip() for field in ("vendor", "class", "device")]
        for folder in root.glob("sys/bus/pci/devices/*")
    ]
    if any(vendor == GOOGLE and device in TPUS for vendor, _, device in cards):
        return 'this machine has a TPU, but JAX does not use it: pip install ".[tpu]"'
    if _has_driver(root) or any(vendor == NVIDIA and kind.startswith(DISPLAY) for vendor, kind, _ in cards):
        return (
            'this machine has an NVIDIA GPU, but JAX does not use it: pip install ".[cuda]" with driver 580 '
            'or later, or ".[cuda12]" with 525 or later'
        )
    return None


def _has_driver(root: Path = Path("/")) -> bool:
    return any(any(root.glob(pattern)) for pattern in ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*"))


def _join_hosts(config: MeshConfig) -> None:
    if not (config.distributed or config.coordinator) or jax.distributed.is_initialized():
        return
    if config.coordinator and (config.process is None or config.process >= (config.processes or 0)):
        raise UserError("mesh.coordinator needs mesh.processes, and a mesh.process below that")
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    on_loopback = config.coordinator.startswith(("127.", "localhost"))
    try:
        jax.distributed.initialize(
            config.coordinator or None,
            config.processes,
            config.process,
            local_device_ids=_visible_gpus(),
            cluster_detection_method="deactivate" if config.coordinator else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=config.coordinator if on_loopback else None,  # else every interface
        )
    except ValueError as error:
        raise UserError(f"mesh.distributed found no cluster ({error}); set mesh.coordinator") from error


def _visible_gpus() -> list[int] | None:
    """Under Slurm, JAX gives a process one GPU unless told. One task on a node should have them all."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    alone = os.environ.get("SLURM_NTASKS") == os.environ.get("SLURM_JOB_NUM_NODES", "")
    return list(range(len(visible.split(",")))) if visible and alone else None
