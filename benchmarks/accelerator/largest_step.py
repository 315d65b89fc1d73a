"""Time a step of the largest Qwen2.5 shape that fits, beside its estimate. Leaves its turns for a peer."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import tiny
import torch
from step import random_weights

from srr1_jax.config import Config, MeshConfig, load_config
from srr1_jax.model.fitting import fitting_sizes
from srr1_jax.model.folder import ModelFiles
from srr1_jax.model.jax_setup import start_jax
from srr1_jax.model.memory import Estimate
from srr1_jax.model.runtime import Runtime
from srr1_jax.model.sizes import GIB, Hardware
from srr1_jax.plan.compiled import compile_all
from srr1_jax.plan.episodes import paper_episodes, replay
from srr1_jax.plan.programs import Programs
from srr1_jax.plan.timing import Timing
from srr1_jax.platform import platform_of
from srr1_jax.rollout.rollouts import Rollouts
from srr1_jax.system.devices import rates_of
from srr1_jax.training.optimiser import Optimiser
from srr1_jax.training.trainer import Trainer

FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "tie_word_embeddings"),
)
SHAPES = {
    "Qwen2.5-7B": (28, 3584, 18944, 28, 4, 152064, False),
    "Qwen2.5-3B": (36, 2048, 11008, 16, 2, 151936, True),
    "Qwen2.5-1.5B": (28, 1536, 8960, 12, 2, 151936, True),
    "Qwen2.5-0.5B": (24, 896, 4864, 14, 2, 151936, True),
}
ON_A_CPU = {"a toy": (2, 64, 128, 4, 2, 1024, True)}
GROUPS = 6  # for each device
PEER_BYTES = 24  # for each weight, on the peer's one device: 18 that last, and its casts and activations


def largest(folder: Path) -> tuple[str, Config]:
    """Leaves its description in `folder`. The KL term is whole, as in the peer."""
    hardware = Hardware.of(jax.devices(), platform_of(jax.devices()[0]))
    on_cpu = hardware.platform.name == "cpu"
    settings = {
        "model.path": folder,
        "loss.kl_share": 1,
        "train.batch": (1 if on_cpu else GROUPS) * hardware.devices,
    }
    config = load_config(None, settings | {"train.steps": 1, "agent.max_tokens": 1536 if on_cpu else 6144})
    tiny.write_tokenizer(folder)
    for name, shape in (ON_A_CPU if on_cpu else SHAPES).items():
        (folder / "config.json").write_text(
            json.dumps({"model_type": "qwen2", **dict(zip(FIELDS, shape, strict=True))})
        )
        estimate = Estimate(config, ModelFiles.read(str(folder)).architecture(config.model), hardware)
        if estimate.peak(fitting_sizes(estimate)) <= hardware.usable_bytes:
            return name, config
    sys.exit("not even the smallest shape fits")


def timed_step(rollouts: Rollouts, trainer: Trainer, groups: list) -> tuple[dict[str, float], float, float]:
    """The seconds of each part, the FLOPs that they needed, and the gap between sampler and trainer."""
    jobs = [[replay(episode, number) for number, episode in enumerate(group)] for group in groups]
    started, flops = time.perf_counter(), trainer.flops
    stats = rollouts.run(rollouts.place(trainer.weights), jobs, 1.0, 1.0)
    played, episodes = time.perf_counter(), [job.episode for group in jobs for job in group]
    metrics = trainer.update([trainer.batch(episodes, np.linspace(0.1, 1, len(episodes)), 1.0)], 5e-6)
    if metrics["skipped"]:
        sys.exit("the gradient is not finite")
    seconds = {"rollouts": played - started, "update": time.perf_counter() - played}
    return seconds, stats.flops + trainer.flops - flops, metrics["logprob_gap_max"]


def main(scratch: str) -> None:
    start_jax(MeshConfig())
    folder, device, started = Path(scratch, "largest"), jax.local_devices()[0], time.perf_counter()
    name, config = largest(folder)
    runtime = Runtime.start(config, ModelFiles.read(str(folder)), training=True)
    programs = Programs(
        config, runtime.architecture, runtime.platform, runtime.sizes, runtime.mesh, runtime.replicas[0]
    )
    size, sizes = programs.sampler.tokenizer_size, runtime.sizes
    no_stops: Any = SimpleNamespace(size=size, token_bytes=[b"x"] * size, end_ids=())
    runtime, groups = replace(runtime, tokenizer=no_stops), paper_episodes(config, size)
    print(
        f"  {name}, {len(groups)} groups, {runtime.platform.kernels} attention, {sizes}",
        flush=True,
    )

    rates = rates_of(device, sizes.dtype)
    timing = Timing(programs, rates)
    called = {key: programs[key] for key in timing.called}
    estimate = timing.estimate(compile_all(called, len(called)) if device.platform == "gpu" else {})
    trainer = Trainer(runtime, config.loss, config.agent.max_tokens, random_weights(runtime.trained()), {})
    trainer.begin(Optimiser.adamw(config.train, 5e-6))
    trainer.fix_reference()
    rollouts = tiny.rollouts_of(config, runtime, tiny.FixedRetriever())
    timed_step(rollouts, trainer, groups)
    warmed = time.perf_counter()
    seconds, flops, gap = timed_step(rollouts, trainer, groups)

    print(f"  {'seconds':12}{'measured':>10}{'estimated':>11}")
    for part, key in {"rollouts": "rollout_seconds", "update": "update_seconds"}.items():
        print(f"  {part:12}{seconds[part]:10.2f}{estimate[key]:11.2f}")
    share = flops / sum(seconds.values()) / (jax.device_count() * rates.peak)
    print(
        f"  MFU {share:.1%}; log-prob gap {gap:.2g}; compiling and warming up took {warmed - started:.0f} s"
    )
    if peak := (device.memory_stats() or {}).get("peak_bytes_in_use"):
        expected = Estimate(config, runtime.architecture, Hardware.of(jax.devices(), runtime.platform)).peak(
            sizes
        )
        print(f"  Peak memory {peak / GIB:.1f} GiB; estimated {expected / GIB:.1f}")

    def for_peer(episode: Any) -> dict[str, Any]:
        turns = [{"context": t.context.tolist(), "sampled": t.sampled.tolist()} for t in episode.turns]
        return {"advantage": 1.0, "turns": turns}

    own = [list(map(for_peer, group)) for group in groups[:: jax.device_count()]]
    (folder / "turns.json").write_text(json.dumps({"groups": own}))
    weights = runtime.architecture.parameters(runtime.architecture.shapes())
    fits = PEER_BYTES * weights <= Hardware.of(jax.devices(), runtime.platform).device_bytes
    peers = {"cpu": "cpu", "gpu": "cuda" if torch.version.cuda else None}
    peer = peers.get(device.platform) if fits else None
    (folder / "step.json").write_text(json.dumps(seconds | {"dtype": str(sizes.dtype), "device": peer}))


if __name__ == "__main__":
    main(sys.argv[1])
