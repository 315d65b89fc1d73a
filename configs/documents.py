"""SmolLM2-135M on your own questions and documents, with room for whole passages. For a CPU.

It needs `data.train` and `retriever.corpus`.
"""

from ml_collections import ConfigDict

from srr1_jax.config import preset


def get_config() -> ConfigDict:
    config = preset("quickstart")
    config.workdir = "runs/documents"
    config.data.train = config.data.eval = ""
    config.agent.max_searches = 2
    config.agent.max_tokens = 2048
    config.agent.turn_tokens = 96
    config.agent.document_tokens = 640  # two passages of up to 150 words, even of technical text
    config.reward.count_start = 1
    config.warm_start.batch = 4
    config.rollout.temperature = 0.8
    config.train.steps = 10
    config.train.batch = 4
    config.train.group = 6
    config.loss.beta = 0.0
    config.loss.skip_equal_groups = True
    config.eval.limit = 200
    return config
