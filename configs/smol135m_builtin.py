"""Does RL alone help? A very short warm start, then GRPO-IR on the built-in data. For a CPU."""

from ml_collections import ConfigDict

from srr1_jax.config import preset


def get_config() -> ConfigDict:
    config = preset("quickstart")
    config.workdir = "runs/smol135m_builtin"
    config.retriever.top_k = 5
    config.agent.document_tokens = 256
    config.agent.max_tokens = 1536
    config.reward.count_start = 3  # a question's third hop must cost nothing
    config.warm_start.steps = 30
    config.warm_start.batch = 4
    config.warm_start.learning_rate = 2e-4
    config.train.steps = 20
    config.train.learning_rate = 2e-5
    config.train.batch = 5
    config.train.group = 6
    config.train.row_tokens = 1536
    config.rollout.slots = 32
    config.loss.beta = 0.0
    config.loss.skip_equal_groups = True
    config.eval.limit = None
    config.eval.by = "hops"
    config.checkpoint.every = 10
    return config
