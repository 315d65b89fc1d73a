"""Choosing the sizes that a config leaves open: the fastest that fit the devices' memory."""

from dataclasses import replace

import jax.numpy as jnp

from srr1_jax.errors import UserError
from srr1_jax.model.memory import Estimate
from srr1_jax.model.sharding import check_replicas
from srr1_jax.model.sizes import GIB, Sizes, round_row

ROLLOUT_SHARE = 0.8  # of a device, at which a sampler's open sizes aim; the rest is for fragmentation
USUAL_CONTEXT = 1536  # tokens of cache for a slot; longer episodes borrow from shorter ones


def fitting_sizes(estimate: Estimate) -> Sizes:
    """The config's sizes, and for those that it leaves open, the fastest that fit."""
    config, platform, longest = estimate.config, estimate.hardware.platform, estimate.config.agent.max_tokens
    if config.rollout.cache_tokens is not None and config.rollout.cache_tokens < longest:
        raise UserError(f"rollout.cache_tokens must hold one episode: agent.max_tokens is {longest}")
    check_replicas(
        config.rollout.tensor, estimate.architecture, estimate.hardware.devices // estimate.hardware.hosts
    )
    dtype = jnp.dtype(platform.dtype_for(config.model.dtype))
    return _fit_sampler(estimate, _fit_update(estimate, Sizes(dtype, 1, longest, 32, True, False)))


def _fit_update(estimate: Estimate, base: Sizes) -> Sizes:
    """Chooses the update's sizes. To save memory it shortens rows, then remats, then gathers by layer."""
    train, platform = estimate.config.train, estimate.hardware.platform
    # A frozen base that is whole on each device is also the sampler's, if both split it alike.
    lora, shared = estimate.architecture.lora_rank, estimate.mesh["tensor"] == estimate.config.rollout.tensor
    wholes = [True] if platform.unrolls and (shared or not lora) else []
    if not (wholes and lora and estimate.mesh["fsdp"] == 1):
        wholes.append(False)
    rows = [train.row_tokens or min(row, 4 * estimate.config.agent.max_tokens) for row in platform.row_tokens]
    options = [
        replace(base, row_tokens=round_row(row, row), remat=remat, whole=whole)
        for whole in wholes
        for remat in ((False, True) if train.remat is None else (train.remat,))
        for row in rows
    ]
    # Where the longest context sets the peak anyway, shorter rows gain nothing.
    budget = max(platform.update_share * estimate.hardware.device_bytes, estimate.peak(options[-1]))
    return next(sizes for sizes in options if estimate.peak(sizes) <= budget)


def _fit_sampler(estimate: Estimate, base: Sizes) -> Sizes:
    rollout, longest = estimate.config.rollout, estimate.config.agent.max_tokens
    usual = [
        n for n in (256, 192, 128, 96, 64, 48, 32, 16, 8, 4) if n <= estimate.hardware.platform.most_slots
    ]
    options = [
        replace(
            base,
            slots=n,
            cache_tokens=rollout.cache_tokens or max(longest, n * min(longest, USUAL_CONTEXT)),
        )
        for n in ([rollout.slots] if rollout.slots else usual)
    ]
    budget = ROLLOUT_SHARE * estimate.hardware.device_bytes
    return next((sizes for sizes in options if sum(estimate.rollout(sizes).values()) <= budget), options[-1])


def check_fits(estimate: Estimate, sizes: Sizes) -> None:
    peak, hardware = estimate.peak(sizes), estimate.hardware
    if peak > hardware.usable_bytes:
        raise UserError(
            f"this needs about {peak / GIB:.1f} GiB on each of {hardware.devices} "
            f"{hardware.platform.name} device(s), which have {hardware.usable_bytes / GIB:.1f} GiB to "
            "use: add devices or set rollout.tensor; in a new run, also set model.lora_rank or lower "
            "agent.max_tokens. `plan` shows the details"
        )
