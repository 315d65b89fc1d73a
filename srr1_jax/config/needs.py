"""The conditions under which some settings have an effect. Each test takes the whole config."""

from typing import TYPE_CHECKING

from srr1_jax.config.fields import Need
from srr1_jax.config.lists import names_own_data, split_list

if TYPE_CHECKING:
    from srr1_jax.config.schema import Config


def _plays(config: Config, *methods: str) -> bool:
    """A user's own method may read any setting."""
    return any(name in methods or ":" in name for name in [config.method, *split_list(config.eval.methods)])


def _pays_for_searches(config: Config) -> bool:
    function = config.reward.function
    return ":" in function or (not function and _plays(config, "srr1", "srr1_keep"))


def _reads_question_files(config: Config) -> bool:
    data = config.data
    return any(map(names_own_data, (data.train, data.eval, data.validation, config.warm_start.data)))


def _searches(config: Config, *backends: str) -> bool:
    """A user's own retriever may read any setting too."""
    return config.retriever.backend in backends or ":" in config.retriever.backend


SERVER = Need("retriever.backend is elasticsearch, opensearch or http", lambda c: not c.retriever.is_local)
NAMED_INDEX = Need(
    "retriever.backend is dense, hybrid, elasticsearch or opensearch",
    lambda c: _searches(c, "dense", "hybrid", "elasticsearch", "opensearch"),
)
DENSE = Need("retriever.backend is dense or hybrid", lambda c: _searches(c, "dense", "hybrid"))
RANKING = Need(
    "retriever.backend is hybrid, or there is a reranker",
    lambda c: _searches(c, "hybrid") or c.retriever.reranker,
)
ENCODERS = Need(f"{DENSE.words}, or there is a reranker", lambda c: DENSE.is_met(c) or c.retriever.reranker)
HTTP = Need("retriever.backend is http", lambda c: _searches(c, "http"))
OUR_INDEX = Need("retriever.backend is not http", lambda c: c.retriever.backend != "http")
TLS = Need(
    "a server's retriever.url starts with https",
    lambda c: SERVER.is_met(c) and c.retriever.url.lower().startswith("https"),
)
OWN_QUESTIONS = Need("questions come from a file", _reads_question_files)
COORDINATOR = Need("mesh.coordinator is set", lambda c: c.mesh.coordinator)
DEMONSTRATIONS = Need("warm_start.steps is above 0", lambda c: c.warm_start.steps)
WARM_START = Need(DEMONSTRATIONS.words, DEMONSTRATIONS.is_met, ("warm_start.steps",))
SAVED_EPISODES = Need(
    "warm_start.data names saved episodes",
    lambda c: c.warm_start.steps and names_own_data(c.warm_start.data),
    ("warm_start.steps",),
)
ADAMW = Need(
    "train.optimiser is empty, or there is a warm start",
    lambda c: not c.train.optimiser or c.warm_start.steps,
    ("train.optimiser",),
)
ADAPTERS = Need("model.lora_rank is above 0", lambda c: c.model.lora_rank, ("model.lora_rank",))
KL_TERM = Need("loss.beta is above 0", lambda c: c.loss.beta, ("loss.beta",))
OPEN_ENDED = Need("train.steps is None", lambda c: c.train.steps is None, ("train.steps",))
VALIDATION = Need("eval.every is set", lambda c: c.eval.every, ("eval.every",))
EVALUATION = Need("data.eval or eval.every is set", lambda c: c.data.eval or c.eval.every, ("data.eval",))
SAMPLING = Need("eval.temperature is above 0", lambda c: c.eval.temperature, ("eval.temperature",))
RETRIES = Need("the method is search_r1", lambda c: _plays(c, "search_r1"), ("method",))
PAPERS_REWARD = Need("the reward is the paper's", _pays_for_searches, ("method", "reward.function"))
