"""SmolLM2-135M learns one to three hops on the built-in data, with five passages a search. For a CPU."""

from ml_collections import ConfigDict

from srr1_jax.config import preset


def get_config() -> ConfigDict:
    config = preset("quickstart")
    config.workdir = "runs/smol135m_builtin"
    config.retriever.top_k = 5
    config.agent.document_tokens = 256
    config.agent.max_tokens = 1536
    config.reward.count_start = 3  # a question's third hop must cost nothing
    config.warm_start.steps = 120
    config.warm_start.learning_rate = 4e-4
    config.warm_start.schedule = "linear"
    config.warm_start.batch = 4
    config.train.steps = 15
    config.train.learning_rate = 2e-5
    config.train.batch = 5
    config.train.group = 6
    config.train.row_tokens = 1536
    config.loss.beta = 0.0
    config.loss.skip_equal_groups = True
    config.eval.limit = None
    config.eval.by = "hops"
    config.checkpoint.every = 10
    config.checkpoint.keep = 6
    return config
