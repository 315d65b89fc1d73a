"""The paper's experiment: Qwen2.5-7B-Instruct on MuSiQue, searching Wikipedia. For 4 x A100-80GB.

Its hyperparameters are the defaults, so little but the data and the retriever is named here.
"""

from ml_collections import ConfigDict

from srr1_jax.config import default_config

FLASHRAG = "hf://datasets/RUC-NLPIR/FlashRAG_datasets"
BENCHMARKS = ("musique/dev", "2wikimultihopqa/dev", "bamboogle/test", "hotpotqa/dev")


def get_config() -> ConfigDict:
    config = default_config()
    config.workdir = "runs/qwen7b"
    config.data.train = f"{FLASHRAG}/musique/train.jsonl"
    config.data.eval = ",".join(f"{FLASHRAG}/{name}.jsonl" for name in BENCHMARKS)
    config.retriever.backend = "elasticsearch"
    config.retriever.corpus = "hf://datasets/wikimedia/wikipedia/20231101.en/*.parquet"
    config.agent.turn_tokens = 1024  # every device waits for an episode that rambles
    return config
