"""What XLA makes of the CPU's programs."""

import re

import jax
import pytest
from plan_cases import configured

from srr1_jax.model.fitting import fitting_sizes
from srr1_jax.model.memory import Estimate
from srr1_jax.model.sharding import make_mesh
from srr1_jax.model.sizes import Hardware
from srr1_jax.plan.programs import Programs
from srr1_jax.platform import CPU


@pytest.mark.large
@pytest.mark.parametrize("key", [("decode", 4), ("prefill", 16), ("accumulate", 1024, 1024)])
def test_no_matmul_in_bf16_is_widened_to_float32(tmp_path, key):
    settings = {"model.dtype": "bfloat16", "agent.max_tokens": 1024}
    config, model = configured(tmp_path, (2, 576, 1536, 9, 3, 4096), "quickstart", settings)
    sizes = fitting_sizes(Estimate(config, model, Hardware(CPU, 1, 1, 2**35)))
    mesh = make_mesh(config.mesh, model, jax.devices()[:1])
    program = Programs(config, model, CPU, sizes, mesh, mesh)[key]
    with jax.default_matmul_precision("default"):
        text = program.function.lower(*program.arguments).compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    operands = re.findall(r" dot\((%\S+), (%[^\s)]+)\)", text)
    assert {types[name] for pair in operands for name in pair} == {"bf16"}
