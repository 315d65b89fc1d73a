"""Time one training step on scripted episodes: `python benchmarks/step.py FILE --groups N`."""

import argparse
import json
import math
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from replay import Replay, Workload

from srr1_jax.agents import srr1
from srr1_jax.config import Config, load_config
from srr1_jax.episode import Episode
from srr1_jax.errors import UserError
from srr1_jax.model.architecture import Weights
from srr1_jax.model.folder import ModelFiles
from srr1_jax.model.runtime import Runtime
from srr1_jax.model.sizes import GIB
from srr1_jax.model.weights import load_weights
from srr1_jax.plan.programs import Programs
from srr1_jax.system.devices import matmul_rate
from srr1_jax.system.huge_pages import restart_with_huge_pages
from srr1_jax.training.loss import equal_rewards, group_advantages
from srr1_jax.training.optimiser import Optimiser
from srr1_jax.training.phases import GRPO, questions_at
from srr1_jax.training.trainer import Trainer
from srr1_jax.training.tree import live_size

STEP = 1


def random_weights(wanted: Weights) -> Weights:
    def draw(seed: int, like: jax.ShapeDtypeStruct) -> jax.Array:
        return 0.02 * jax.random.normal(jax.random.key(seed), like.shape, like.dtype)

    return {
        name: jax.jit(draw, static_argnums=1, out_shardings=like.sharding)(seed, like)
        for seed, (name, like) in enumerate(wanted.items())
    }


def rewards_of(config: Config, group: Sequence[Episode]) -> list[float]:
    return [srr1.reward(episode, config)["reward"] for episode in group]


def turns_for_peers(config: Config, groups: Sequence[Sequence[Episode]]) -> dict[str, Any]:
    def describe(group: Sequence[Episode]) -> list[dict[str, Any]]:
        rewards = rewards_of(config, group)
        return [
            {
                "advantage": float(advantage),
                "reward": reward,
                "turns": [
                    {"context": t.context.tolist(), "sampled": t.sampled.tolist()} for t in episode.turns
                ],
            }
            for episode, reward, advantage in zip(group, rewards, group_advantages(rewards), strict=True)
        ]

    return {"groups": [describe(group) for group in groups]}


def peak_gib() -> float:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return (
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            * (1 if sys.platform == "darwin" else 1024)
            / GIB
        )
    return (device.memory_stats() or {}).get("peak_bytes_in_use", math.nan) / GIB


def compile_step(config: Config, runtime: Runtime, grpo: GRPO, groups: list[list[Episode]] | None) -> None:
    """Compiles the sampler's programs and, given the step's `groups`, those of its update."""
    programs = Programs(
        config, runtime.architecture, runtime.platform, runtime.sizes, runtime.mesh, runtime.replicas[0]
    )
    programs.sampler, programs.update = grpo.rollouts.samplers[0], grpo.trainer.programs
    keys: list[tuple] = [("prefill", rows) for rows in runtime.platform.prefill_sizes]
    keys += [("decode", slots) for slots in programs.sampler.decode_sizes]
    if groups:
        rewards = [rewards_of(config, group) for group in groups]
        compared = list(map(group_advantages, rewards)), list(map(equal_rewards, rewards))
        (batch,) = grpo.batches(STEP, groups, *compared)
        keys += [("score", rows.tokens.shape[1]) for rows in batch.kl_rows.micro_batches]
        keys += [("accumulate", rows.tokens.shape[1], live_size(rows)) for rows in batch.rows.micro_batches]
        keys += [("apply",)]
    for key in dict.fromkeys(keys):
        programs[key].function.lower(*programs[key].arguments).compile()
    grpo.rollouts.place(grpo.trainer.weights)


def time_step(grpo: GRPO, rollouts_only: bool) -> dict[str, float]:
    compiling: list[float] = []

    def note(event: str, seconds: float, **_: Any) -> None:
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiling.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(note)
    if rollouts_only:
        started = time.perf_counter()
        grpo.play(STEP, lambda _: None)
        figures = {"rollout_s": time.perf_counter() - started}
    else:
        metrics = grpo.step(STEP, lambda _: None).metrics
        print(json.dumps(metrics), file=sys.stderr)
        figures = {f"{part}_s": metrics[f"{part}_seconds"] for part in ("rollout", "update")}
        figures["update_tflop"] = grpo.trainer.flops / 1e12
    print(f"compiling took {sum(compiling):.1f} s of the timed step", file=sys.stderr)
    return figures | {"peak_gib": peak_gib()}


def main(arguments: argparse.Namespace) -> None:
    workload = Workload.read(arguments.file, arguments.first, arguments.groups)
    settings = {
        "model.path": arguments.model,
        "model.dtype": arguments.dtype,
        "train.batch": len(workload.groups),
        "train.group": workload.group_size,
        "loss.documents": arguments.documents,
        "loss.kl_share": arguments.kl_share,
    }
    config = load_config(None, settings)
    runtime = Runtime.start(config, ModelFiles.read(config.model.path), training=not arguments.save_turns)
    replay = Replay(config, runtime, workload)
    groups = replay.without_model()
    if arguments.save_turns:
        Path(arguments.save_turns).write_text(json.dumps(turns_for_peers(config, groups)))
        return

    trained, frozen = (
        random_weights(wanted) if arguments.random_weights else load_weights(config.model.path, wanted)
        for wanted in (runtime.trained(), runtime.frozen())
    )
    trainer = Trainer(runtime, config.loss, config.agent.max_tokens, trained, frozen)
    trainer.begin(Optimiser.adamw(config.train, config.train.learning_rate))
    if config.loss.beta:
        trainer.fix_reference()
    sections = config.train, config.loss, config.rollout
    grpo = GRPO(trainer, replay, replay.agent, list(workload.groups), lambda _: 1.0, *sections, config.seed)
    asked = questions_at(grpo.questions, config.train.batch, config.seed, STEP)
    in_order = [groups[grpo.questions.index(question)] for question in asked]
    started = time.perf_counter()
    compile_step(config, runtime, grpo, None if arguments.rollouts_only else in_order)
    result = {"compile_s": time.perf_counter() - started} | time_step(grpo, arguments.rollouts_only)
    rate = matmul_rate(jax.local_devices()[0], runtime.sizes.dtype)
    result["matmul_tflops"] = rate * (1 if jax.default_backend() == "cpu" else jax.device_count()) / 1e12
    print(json.dumps({name: round(value, 4) for name, value in result.items()}))


if __name__ == "__main__":
    restart_with_huge_pages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="episodes as JSON Lines, each with its `system` prompt")
    parser.add_argument("--groups", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first group to take")
    parser.add_argument("--documents", choices=["masked", "blocked"], default="masked")
    parser.add_argument("--kl-share", type=float, help="1 for the whole KL term, which the peers compute")
    parser.add_argument("--rollouts-only", action="store_true", help="time no update")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true", help="read only the config and tokenizer")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument(
        "--save-turns", metavar="FILE", help="run no model; write the token ids for the peers"
    )
    try:
        main(parser.parse_args())
    except UserError as error:
        sys.exit(f"error: {error}")
