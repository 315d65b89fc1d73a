"""The 7B programs as XLA compiles them for cards that are not here: their counts, memory and seconds."""

import functools
import importlib.util
import math

import jax
import pytest
from plan_cases import QWEN_7B, write_config

from srr1_jax.config import load_config
from srr1_jax.plan import budget, compiled
from srr1_jax.plan.hlo import walk

pytestmark = [
    pytest.mark.accelerators,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the `cuda` extra"),
]
PAPER = ["a100-80gb:4", "h100-80gb:4"]
SMALLEST_MATRIX = 512 * 3584


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """A plan, and the programs that were compiled for it. `loss.kl_share` changes none of them."""
    known = {}

    @functools.cache
    def make(preset, target, kl_share=None, shape=QWEN_7B, **settings):
        programs = known.setdefault((preset, target, shape, str(settings)), {})

        def compile_new(wanted):
            programs.update(compiled.compile_all({k: v for k, v in wanted.items() if k not in programs}))
            return programs

        settings = settings | {"model.path": write_config(tmp_path_factory.mktemp("model"), shape)}
        precision = jax.config.values["jax_default_matmul_precision"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(budget, "compile_all", compile_new)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            jax.config.update("jax_default_matmul_precision", None)
            try:
                planned = budget.make_plan(
                    load_config(preset, settings | {"loss.kl_share": kl_share}), target
                )
            finally:
                jax.config.update("jax_default_matmul_precision", precision)
        assert planned["source"] == "xla", planned["why_estimated"]
        return planned, programs

    return make


def operations(programs, *names):
    return [op for key, program in programs.items() if key[0] in names for op, _ in walk(program.operations)]


def made(operation):
    """The sizes of the arrays that a kernel writes anew, as opposed to in place."""
    in_place = operation.code == "while" or operation.traffic() < operation.bytes
    return [] if in_place else [math.prod(result.sizes) for result in operation.results]


@pytest.mark.parametrize(
    ("target", "share", "seconds"),
    [(PAPER[0], None, 225), (PAPER[0], 1, 265), (PAPER[1], None, 95), (PAPER[1], 1, 110)],
)
def test_the_papers_step_stays_within_its_estimated_seconds_and_memory(plan, target, share, seconds):
    planned, _ = plan("qwen7b", target, share)
    print({name: value for name, value in planned.items() if "seconds" in name or name == "peak_gib"})
    assert planned["step_seconds"] <= seconds and planned["peak_gib"] <= 68
    assert planned["estimate_gib"] == pytest.approx(planned["peak_gib"], rel=0.05)
    by_program, update = planned["programs_gib"], planned["update_gib"]
    assert planned["peak_gib"] == max(each["total"] for each in by_program.values())
    assert by_program["apply"]["activations"] < 0.1 * update["parameters"]  # its donations take effect


@pytest.mark.parametrize("target", PAPER)
def test_no_loop_of_unknown_length_stands_inside_a_layer(plan, target):
    _, programs = plan("qwen7b", target, None)
    expected = {
        "prefill": ["draw"],
        "decode": ["tokens", "draw"],
        "score": ["logits"],
        "accumulate": ["logits"],
    }
    for key, program in programs.items():
        loops = [op for op, _ in walk(program.operations) if op.code == "while" and not op.trips]
        assert len(loops) == len(scopes := expected.get(key[0], [])), key
        assert all(scope in loop.scopes for scope, loop in zip(scopes, loops, strict=True))


@pytest.mark.parametrize("target", PAPER)
def test_a_decoded_token_takes_few_kernels_and_nothing_copies_the_cache(plan, target):
    planned, programs = plan("qwen7b", target, None)
    (loop,) = (op for op in programs["decode", 256].operations if op.code == "while")
    assert 28 * 7 < sum(times for _, times in walk(loop.called("body"))) <= 700
    one_layer = planned["sizes"]["cache_tokens"] * 4 * 128
    assert all(size < one_layer for op in operations(programs, "prefill", "decode") for size in made(op))


@pytest.mark.parametrize("target", PAPER)
def test_a_micro_batch_gathers_no_weights_and_sends_no_matrix_in_float32(plan, target):
    planned, programs = plan("qwen7b", target, None)
    collectives = [found for op in operations(programs, "score", "accumulate") if (found := op.collective())]
    large = [op for op in collectives if op.exchanged() >= SMALLEST_MATRIX]
    assert planned["sizes"]["whole"]
    assert {op.code.removesuffix("-start") for op in large} == {"reduce-scatter", "all-to-all"}
    assert {operand.results[0].dtype for op in large for operand in op.operands} == {"bf16"}
    stack = 28 * 3584 * 3584 // 4  # no stack of gradients is filled with zeros or transposed
    stacks = [op for op in operations(programs, "accumulate") if op.results[0].sizes[:1] == (28,)]
    assert stacks and not [op for op in stacks if max(made(op), default=0) >= stack]


def test_lora_fits_24_gb_and_its_decoding_copies_no_weights(plan):
    planned, programs = plan("qwen7b_lora", "rtx4090")
    assert planned["fits"] and planned["peak_gib"] <= 20
    assert planned["estimate_gib"] == pytest.approx(planned["peak_gib"], rel=0.05)
    decoding = [op for op, _ in walk(programs["decode", planned["sizes"]["slots"]].operations)]
    moved = sum(op.traffic() for op in decoding if op.code != "while" and not op.is_own_kernel)
    assert 14e9 < moved < 1.1 * 14.2e9  # a token reads each weight but the embedding once


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("rtx4090", {"model.dtype": "float32", "model.lora_rank": 4, "loss.documents": "blocked"}),
        ("h100-80gb:4", {"mesh.tensor": 2, "rollout.tensor": 2}),
        ("b200", {"model.kernels": "plain"}),
    ],
)
def test_other_cards_and_settings_compile(plan, target, settings):
    """With two of 7B's layers, so that it is quick."""
    planned, programs = plan("qwen7b", target, None, (2, *QWEN_7B[1:]), **settings, **{"train.batch": 8})
    fused = any(op.is_own_kernel for op in operations(programs, "decode", "accumulate"))
    assert fused == (planned["kernels"] == "fused") == ("model.kernels" not in settings)
    assert planned["estimate_gib"] == pytest.approx(planned["peak_gib"], rel=0.15)
