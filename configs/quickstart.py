"""SmolLM2-135M on the built-in, generated encyclopedia: minutes on a laptop's CPU."""

from importlib.resources import files

from ml_collections import ConfigDict

from srr1_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.workdir = "runs/quickstart"
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.retriever.top_k = 2
    config.agent.prompt_file = str(files("srr1_jax.presets") / "short_prompt.txt")
    config.agent.max_searches = 4
    config.agent.max_tokens = 1024
    config.agent.turn_tokens = 64
    config.agent.document_tokens = 160
    config.warm_start.steps = 20
    config.warm_start.batch = 3
    config.train.steps = 4
    config.train.batch = 3
    config.train.group = 4
    config.train.learning_rate = 2e-5
    config.train.row_tokens = 1024
    config.eval.limit = 16
    config.checkpoint.keep = 1
    return config
