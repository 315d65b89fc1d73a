"""The five invariants of docs/architecture.md on all devices at hand, for a small random model."""

import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import tiny

from srr1_jax.config import MeshConfig
from srr1_jax.episode import Question
from srr1_jax.model.jax_setup import start_jax

QUESTIONS = [Question(name, f"{name} has which river") for name in tiny.NAMES[:4]]
# The largest error in a log-prob, and in a weight's gradient as a share of its norm. bf16 has 8 bits.
LIMITS = {"bfloat16": (0.1, 0.05), "float32": (1e-3, 1e-3)}

Finding = tuple[str, float, float]  # what was measured, its value, and its limit


def findings(model: str, dtype: str, folder: Path) -> Iterator[Finding]:
    settings = {"model.path": model, "model.dtype": dtype, "model.kernels": "fused", "rollout.slots": 8}
    stack = tiny.Stack.build(settings | {"agent.max_tokens": 512, "train.row_tokens": 256})
    trainer, size, (close, parallel) = stack.trainer, stack.runtime.tokenizer.size, LIMITS[dtype]
    yield "kernels that gave way to plain attention", stack.runtime.platform.kernels == "plain", 0

    def play(questions: list[Question]) -> list:
        jobs = [[stack.job(q, "tiny:EDITOR", "Search. " * 30, 1, n) for n in range(2)] for q in questions]
        return stack.play(jobs)

    def agreement(when: str, episodes: list, theirs: object) -> Iterator[Finding]:
        expected = tiny.torch_logprobs(theirs, tiny.turns_of(episodes), size).detach().numpy()
        for name, ours in {
            "sampler": tiny.sampler_logprobs(episodes),
            "trainer": stack.logprobs(episodes),
        }.items():
            yield (
                f"1. the {name}'s log-probs against transformers, {when}",
                np.abs(ours - expected).max(),
                close,
            )

    episodes, advantages = play(QUESTIONS), np.linspace(-1, 2, 2 * len(QUESTIONS))
    yield from agreement("at first", episodes, tiny.torch_model(model))

    batch = trainer.batch(episodes, advantages, 1.0)
    gradient, expected = trainer.gradient(batch)[0], tiny.per_turn_gradient(model, episodes, advantages, size)
    errors = [
        np.linalg.norm(np.asarray(gradient[name]) - x) / np.linalg.norm(x) for name, x in expected.items()
    ]
    yield "2. the gradient against one row a turn in float32", np.max(errors), parallel

    sampled = np.concatenate([turn.sampled for turn in tiny.turns_of(episodes)])
    altered = [(r.targets != sampled[r.entries])[r.entries >= 0].sum() for r in batch.rows.micro_batches]
    yield "3. scored ids that are not the sampled ones", sum(altered), 0

    if dtype == "float32":  # in bf16, rounding follows the batch and may part them
        pairs = zip(tiny.sampled_ids(play(QUESTIONS[-1:])), tiny.sampled_ids(episodes)[-2:], strict=True)
        yield "4. episodes that change with their neighbours", sum(a != b for a, b in pairs), 0

    trainer.apply(gradient, 1e-3)
    later = play(QUESTIONS)
    yield from agreement("after an update", later, tiny.exported(stack, folder / "updated"))
    trainer.update([batch], 1e-4)
    shapes = {rows.tokens.shape for rows in batch.rows.micro_batches}
    update_programs, sampler = trainer.programs, stack.rollouts.samplers[0]
    allowed = {
        update_programs.accumulate: shapes,
        update_programs.apply: [0],
        sampler.decode: sampler.decode_sizes,
    }
    allowed[sampler.prefill] = sampler.platform.prefill_sizes
    surplus = sum(max(0, program._cache_size() - len(sizes)) for program, sizes in allowed.items())
    yield "5. programs compiled twice", surplus, 0


def main(scratch: str, dtype: str) -> int:
    start_jax(MeshConfig())
    folder, device = Path(scratch, dtype), jax.devices()[0]
    # On an accelerator, the heads of Qwen2.5-7B: seven of 128 numbers for each KV head.
    wide = {} if device.platform == "cpu" else {"hidden_size": 1792, "num_attention_heads": 14}
    model = tiny.write_model(folder / "small", spread=0.5 / wide.get("hidden_size", 64) ** 0.5, **wide)
    passed = True
    print(f"  {dtype} on {jax.device_count()} x {device.device_kind}")
    for name, value, limit in findings(model, dtype, folder):
        print(f"    {name:68}{value:9.2g}  at most {limit:<6g}{'ok' if value <= limit else 'FAILED'}")
        passed &= bool(value <= limit)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
