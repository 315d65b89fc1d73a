"""How long a step takes."""

from typing import Any

from srr1_jax.config import Config
from srr1_jax.memory import Sizes
from srr1_jax.plan import rehearsal
from srr1_jax.plan.episodes import paper_episodes
from srr1_jax.plan.roofline import Profile, Work, elapsed
from srr1_jax.plan.targets import Target


def step_seconds(
    config: Config, sizes: Sizes, target: Target, listed: Any, compiled: Any
) -> dict[str, float]:
    devices, sampler = target.hardware.devices, next(iter(listed.values())).arguments[0]
    profiles = {name: Profile(each.operations, target.rates, devices) for (name,), each in compiled.items()}

    def seconds(work: Work) -> float:
        name, size = (*work.program, 0)[:2]
        if name in ("score", "accumulate"):
            return profiles[f"{name}, {sizes.row_tokens} tokens"].seconds(work, size / sizes.row_tokens)
        names = {"prefill": f"prefill, {32 * size} tokens", "decode": f"decode, {size} slots"}
        return profiles[names.get(name, name)].seconds(work)

    groups = paper_episodes(config, sampler.tokenizer_size)
    rollout = elapsed(rehearsal.rollout(sampler, groups[::devices]), seconds)
    update = elapsed(
        rehearsal.update(config, sizes, devices, [e for group in groups for e in group]), seconds
    )
    return {"rollout_seconds": rollout, "update_seconds": update, "step_seconds": rollout + update}
