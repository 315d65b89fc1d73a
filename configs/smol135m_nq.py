"""SmolLM2-135M on Natural Questions: a short warm start for the format, then GRPO-IR. For a CPU."""

from ml_collections import ConfigDict

from srr1_jax.config import preset


def get_config() -> ConfigDict:
    config = preset("quickstart")
    config.workdir = "runs/smol135m_nq"
    # Each question comes with its paragraph. The run needs few, so it trains on the smaller split.
    config.data.train = "hf://datasets/florin-hf/nq_open_gold/**/*validation*"
    config.data.eval = "hf://datasets/florin-hf/nq_open_gold/**/*test*"
    config.agent.max_searches = 2
    config.agent.turn_tokens = 96
    config.agent.document_tokens = 300
    config.reward.count_start = 1
    config.warm_start.steps = 16
    config.warm_start.batch = 4
    config.rollout.temperature = 0.8
    config.train.steps = 30
    config.train.batch = 6
    config.train.group = 8
    config.train.learning_rate = 3e-5
    config.rollout.slots = 48
    config.loss.beta = 0.0
    config.loss.skip_equal_groups = True
    config.eval.limit = 500
    config.checkpoint.every = 10
    return config
