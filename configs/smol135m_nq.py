"""SmolLM2-135M on Natural Questions: a short warm start for the format, then GRPO-IR. For one GPU."""

from ml_collections import ConfigDict

from srr1_jax.config import preset


def get_config() -> ConfigDict:
    config = preset("quickstart")
    config.workdir = "runs/smol135m_nq"
    # Each question comes with its paragraph. The run needs few, so it trains on the smaller split.
    config.data.train = "hf://datasets/florin-hf/nq_open_gold/**/*validation*"
    config.data.eval = "hf://datasets/florin-hf/nq_open_gold/**/*test*"
    config.agent.max_searches = 2
    config.agent.max_tokens = 1536
    config.agent.turn_tokens = 96
    config.agent.document_tokens = 300
    config.reward.count_start = 1
    config.warm_start.steps = 16
    config.warm_start.batch = 4
    config.rollout.temperature = 0.8
    config.train.steps = 80
    config.train.batch = 32
    config.train.group = 8
    config.train.learning_rate = 5e-5
    config.train.row_tokens = None
    config.loss.beta = 0.0
    config.loss.skip_equal_groups = True
    config.eval.limit = 500
    return config
