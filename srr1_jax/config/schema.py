"""Every setting, with its type, default, help, range and traits. The defaults are the paper's."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, fields, is_dataclass
from typing import Any, Literal

from srr1_jax.config import needs
from srr1_jax.config.fields import Traits, setting
from srr1_jax.config.options import PREFIX, Options


@dataclass(frozen=True)
class ModelConfig:
    path: str = setting(
        "Qwen/Qwen2.5-7B-Instruct",
        "[A model](models.md) or [a PEFT adapter](adapters.md), as a folder or a hub name with an optional "
        "`@revision`; or [an earlier run](stages.md#starting-from-a-run)",
        names="path",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "What to compute in. `auto` is float32 on a CPU, else bfloat16. Trained weights are always float32",
        may_change=True,
    )
    kernels: Literal["auto", "fused", "plain"] = setting(
        "auto",
        "`fused` or `plain` [attention](accelerators.md#kernels). `auto` is fused on a GPU or TPU. On a "
        "CPU, `fused` interprets the GPU's kernels, slowly",
        may_change=True,
        local=True,
    )
    lora_rank: int = setting(0, "Above 0, train adapters on all seven projections and freeze the base", 0)
    lora_alpha: float = setting(
        32.0, "Adapters are scaled by alpha / rank", 0, above=True, needs=needs.ADAPTERS
    )


@dataclass(frozen=True)
class DataConfig:
    """Loading turns a None here into text."""

    train: str = setting(
        None,
        "Comma-separated [sources](data.md) of questions. None: `builtin:train`, unless other settings name"
        " data of your own",
        names="paths",
    )
    eval: str = setting(
        None,
        "The same, for the results, a table row each; empty for no evaluation. None: `builtin:test` when "
        "training on the built-in data, else empty",
        names="paths",
        may_change=True,
    )
    validation: str = setting(
        "",
        "The questions for `eval.every` and `best/`. Empty: a tenth of `data.train`, at most 500, which "
        "training then leaves out",
        needs=needs.VALIDATION,
        names="paths",
        may_change=True,
        training=True,
    )
    columns: str = setting(
        "",
        "[Names the fields](data.md#naming-the-fields) of question files, as in `question=qText,answers=2`. "
        "`keep=NAME` keeps a column in `Question.metadata`",
        needs=needs.OWN_QUESTIONS,
        may_change=True,
    )


@dataclass(frozen=True)
class RetrieverConfig:
    backend: str = setting(
        "embedded",
        "`embedded`, `dense`, `hybrid`, `elasticsearch`, `opensearch` or `http`; see "
        "[retrieval](retrieval.md). Or [your own](extending.md#a-retriever), as `FILE.py:NAME`",
        names="code",
        choices=("embedded", "dense", "hybrid", "elasticsearch", "opensearch", "http"),
    )
    corpus: str = setting(
        "",
        "Comma-separated sources. Empty: the paragraphs in the question files, pooled",
        needs=needs.OUR_INDEX,
        names="paths",
    )
    columns: str = setting(
        "",
        "[Names the fields](data.md#naming-the-fields) of a corpus or of a "
        "server's documents, as in `title=name,text=2`",
        may_change=True,
    )
    passage_words: int = setting(
        100, "Articles are cut into passages of about this many words", 10, needs=needs.OUR_INDEX
    )
    top_k: int = setting(5, "Passages for each search", 1, 100)
    encoder: str = setting(
        "intfloat/e5-small-v2",
        "The sentence-transformers model of [dense search](retrieval.md#dense-hybrid-and-reranked-search), "
        "as a hub name or a folder",
        needs=needs.DENSE,
        names="path",
    )
    reranker: str = setting(
        "", "A cross-encoder that reorders any back end's results, as a hub name or a folder", names="path"
    )
    candidates: int = setting(
        20,
        "Passages that `hybrid` takes from each search, and that a reranker reads",
        1,
        1000,
        needs=needs.RANKING,
    )
    device: str = setting(
        "cpu",
        "Where the encoder and the reranker run, such as `cuda:1`",
        needs=needs.ENCODERS,
        may_change=True,
        local=True,
    )
    url: str = setting(
        "http://127.0.0.1:9200",
        "The server; `https://` turns TLS on. Credentials come from the environment",
        needs=needs.SERVER,
        names="url",
        may_change=True,
    )
    index: str = setting(
        "",
        "A server index's name or, for `dense` and `hybrid`, a FAISS file. Empty: built from the corpus",
        needs=needs.NAMED_INDEX,
    )
    ca_certs: str = setting(
        "",
        "A PEM file, for a server with a private certificate",
        needs=needs.TLS,
        names="path",
        may_change=True,
    )
    timeout: float = setting(
        30.0, "Seconds for each request", 0, above=True, needs=needs.SERVER, may_change=True
    )
    retries: int = setting(
        6,
        "Further attempts, after waits that double from 0.5 s up to 60 s. Then the run saves and stops",
        0,
        needs=needs.SERVER,
        may_change=True,
    )
    connections: int = setting(
        1,
        "Requests in flight at once. Queries that wait are merged into one",
        1,
        needs=needs.HTTP,
        may_change=True,
    )
    cache_size: int = setting(20_000, "Queries whose results are remembered", 0, may_change=True)

    @property
    def is_indexed(self) -> bool:
        """Whether the passages are in an index that we read, and not behind someone's code or API."""
        return self.is_local or self.backend in ("elasticsearch", "opensearch")

    @property
    def is_local(self) -> bool:
        """Whether the search runs in this process."""
        return self.backend in ("embedded", "dense", "hybrid")


@dataclass(frozen=True)
class AgentConfig:
    prompt_file: str = setting(
        "", "A UTF-8 file that replaces [the prompt](#prompts) of `method`", names="path"
    )
    retry_text: str = setting(
        "",
        "What `search_r1` is told after an invalid action, on a line of its own. Empty: our own wording",
        needs=needs.RETRIES,
    )
    max_searches: int = setting(5, "C_max", 1)
    max_tokens: int = setting(
        8192, "An episode's prompt, sampled and document tokens, dropped ones included", 32
    )
    turn_tokens: int = setting(8192, "Sampled tokens between two pauses. The paper's presets set 1,024", 1)
    document_tokens: int = setting(
        2048, "Tokens for one search's results; the longest passages are cut first", 16
    )


@dataclass(frozen=True)
class RewardConfig:
    function: str = setting(
        "", "Empty: the method's own. `f1`: base + F1 if the format is right. Or `FILE.py:NAME`", names="code"
    )
    base: float = setting(0.1, "For the right format")
    retrieval: float = setting(0.2, "For a last search that found the answer", needs=needs.PAPERS_REWARD)
    refine: float = setting(0.3, "For its refinement holding the answer", needs=needs.PAPERS_REWARD)
    count: float = setting(
        0.2, "For searching little; falls to 0 at `agent.max_searches`", needs=needs.PAPERS_REWARD
    )
    count_start: int = setting(2, "C_start: searches that cost nothing", 0, needs=needs.PAPERS_REWARD)
    retrieval_gate: bool = setting(
        True,
        "Pay count, refine and F1 only if the last search found the answer. False is an "
        "[ablation](method.md#ablating-the-gates)",
        needs=needs.PAPERS_REWARD,
    )
    refine_gate: bool = setting(
        True, "Pay F1 only if the last refinement holds the answer", needs=needs.PAPERS_REWARD
    )
    concurrency: int = setting(64, "Calls of the reward that a host runs at once", 1, may_change=True)
    timeout: float = setting(
        300.0, "Seconds for one call. Then the run saves and stops", 0, above=True, may_change=True
    )


@dataclass(frozen=True)
class ToolsConfig:
    concurrency: int = setting(
        64, "Calls of [your own tools](extending.md#a-tool) that a host runs at once", 1, may_change=True
    )
    timeout: float = setting(
        300.0,
        "Seconds for one call of your own tool or retriever. Then the run saves and stops",
        0,
        above=True,
        may_change=True,
    )


@dataclass(frozen=True)
class RolloutConfig:
    temperature: float = setting(
        1.0, "For training episodes, and for the log-probs in the loss", 0, above=True, training=True
    )
    top_p: float = setting(1.0, "For training episodes", 0, 1, above=True, training=True)
    slots: int | None = setting(
        None,
        "Sequences that a sampler replica decodes at once. None: what [fits](plan.md)",
        1,
        may_change=True,
        local=True,
    )
    cache_tokens: int | None = setting(
        None,
        "A replica's KV cache. None: 1,536 a slot, and at least one whole episode",
        1,
        may_change=True,
        local=True,
    )
    tensor: int = setting(1, "Devices in a sampler replica", 1, may_change=True, local=True)


@dataclass(frozen=True)
class WarmStartConfig:
    steps: int = setting(0, "Supervised steps before RL", 0, training=True)
    data: str = setting(
        "",
        "Questions to make [demonstrations](method.md#the-warm-start) from, or "
        "[saved episodes](stages.md#learning-from-saved-episodes). Empty: the questions of `data.train`",
        needs=needs.DEMONSTRATIONS,
        names="paths",
        training=True,
    )
    min_reward: float | None = setting(
        None,
        "Take the saved episodes with at least this reward. None: those whose answer is exactly right",
        needs=needs.SAVED_EPISODES,
        training=True,
    )
    batch: int = setting(4, "Demonstrations a step", 1, needs=needs.WARM_START, training=True)
    learning_rate: float = setting(
        3e-4,
        "For the warm start, which has its own Adam state",
        0,
        above=True,
        needs=needs.WARM_START,
        training=True,
    )
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        "`constant`, or a `linear` or `cosine` [decay](stages.md#the-learning-rate) of that rate",
        needs=needs.WARM_START,
        training=True,
    )


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = setting(
        None, "RL steps. None: `train.epochs` decides", 0, may_change=True, training=True
    )
    epochs: int = setting(
        2,
        "Passes over `data.train`; an epoch's last batch may be short",
        1,
        needs=needs.OPEN_ENDED,
        may_change=True,
        training=True,
    )
    batch: int = setting(256, "Questions a step", 1, training=True)
    group: int = setting(5, "G: episodes for each question", 2, training=True)
    updates: int = setting(
        1, "Optimiser steps for each batch, each on its share of the groups", 1, training=True
    )
    optimiser: str = setting(
        "",
        "Empty: AdamW. Or [an Optax optimiser](extending.md#an-optimiser) for RL, as `FILE.py:NAME`",
        names="code",
        training=True,
    )
    learning_rate: float = setting(5e-6, "At its peak", 0, training=True)
    warmup_steps: int = setting(0, "RL steps over which the rate rises to its peak", 0, training=True)
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        "After the warm-up: `constant`, or a `linear` or `cosine` [decay](stages.md#the-learning-rate) to "
        "the end of the run",
        training=True,
    )
    adam_b1: float = setting(0.9, "AdamW's first decay", 0, 0.99999, needs=needs.ADAMW, training=True)
    adam_b2: float = setting(0.999, "AdamW's second decay", 0, 0.99999, needs=needs.ADAMW, training=True)
    weight_decay: float = setting(0.01, "On all trained weights", 0, needs=needs.ADAMW, training=True)
    max_grad_norm: float = setting(1.0, "The gradient is clipped to this norm", 0, above=True, training=True)
    row_tokens: int | None = setting(
        None, "A device's share of a micro-batch. None: what fits", 32, may_change=True, training=True
    )
    remat: bool | None = setting(
        None,
        "Recompute layers in the backward pass. None: only if memory needs it",
        may_change=True,
        training=True,
    )
    patience: int = setting(
        5, "Stop after this many steps in which no group's rewards differ", 1, may_change=True, training=True
    )
    max_minutes: float | None = setting(
        None,
        "Then save and exit with status 0. Leave time for the save",
        0,
        above=True,
        may_change=True,
        training=True,
    )

    def total_steps(self, questions: int) -> int:
        return self.epochs * -(-questions // self.batch) if self.steps is None else self.steps


@dataclass(frozen=True)
class LossConfig:
    clip: float = setting(0.2, "ε", 0, 1, above=True, training=True)
    clip_high: float | None = setting(None, "A separate upper ε", 0, above=True, training=True)
    beta: float = setting(0.001, "The KL weight. 0 holds no reference in memory", 0, training=True)
    kl_share: float | None = setting(
        None,
        "The share of the episodes on which [the KL term](method.md#the-kl-term-on-a-sample) is taken; 1 "
        "for all. None: min(1, 125 β)",
        0,
        1,
        above=True,
        needs=needs.KL_TERM,
        training=True,
    )
    ratio: Literal["token", "sequence"] = setting(
        "token",
        "`token`, or `sequence` for the geometric mean over an episode. They differ only when "
        "`train.updates` is above 1",
        training=True,
    )
    average: Literal["episode", "token"] = setting(
        "episode",
        "`episode`: over an episode's tokens, then over episodes. `token`: over all tokens",
        training=True,
    )
    scale_by_std: bool = setting(True, "Divide advantages by the group's standard deviation", training=True)
    importance_cap: float | None = setting(
        None, "Weigh each token by min(trainer / sampler probability, this)", 1, training=True
    )
    skip_equal_groups: bool = setting(
        False, "Leave groups of equal reward out of the update, its KL term and its averages", training=True
    )
    documents: Literal["masked", "blocked"] = setting(
        "masked",
        "`blocked` also holds the documents' keys and values constant in RL: [faster, and "
        "biased](method.md#gradients-through-documents)",
        training=True,
    )

    @property
    def kl_sample(self) -> float:
        """The share of the episodes on which the KL term is taken. A heavier term gets a larger one."""
        return self.kl_share or min(1.0, 125 * self.beta) if self.beta else 1.0


@dataclass(frozen=True)
class EvalConfig:
    methods: str = setting(
        "", "Comma-separated, for the results. Empty: `method`", names="list", may_change=True, local=True
    )
    every: int | None = setting(
        None,
        "Every N steps, save and evaluate `method` on `data.validation`, and keep the weights with the best"
        " F1 in `best/`",
        1,
        may_change=True,
        training=True,
    )
    limit: int | None = setting(
        None,
        "Questions from each data set: a fixed random sample, the same for every run",
        1,
        needs=needs.EVALUATION,
        may_change=True,
    )
    samples: int = setting(
        1,
        "Episodes for each question. Above 1, the results add "
        "[pass@k and a majority vote](evaluation.md#samples)",
        1,
        needs=needs.SAMPLING,
        may_change=True,
    )
    by: str = setting(
        "",
        "Comma-separated columns, such as `hops` or `data_source`. The results get [a row for each "
        "value](evaluation.md#rows-for-a-column)",
        names="list",
        may_change=True,
        local=True,
    )
    metrics: str = setting(
        "",
        "[Your own columns](evaluation.md#your-own-metrics), as comma-separated `FILE.py:NAME`",
        names="list",
        may_change=True,
        local=True,
    )
    before: bool = setting(
        True,
        "`train` also evaluates the weights with which RL began, and gives the paired difference",
        may_change=True,
        training=True,
    )
    temperature: float = setting(0.7, "For `eval` and `ask`; 0 is greedy", 0, may_change=True)
    top_p: float = setting(0.9, "For `eval` and `ask`", 0, 1, above=True, may_change=True)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = setting(20, "Steps between checkpoints", 1, may_change=True, training=True)
    minutes: float = setting(
        60.0,
        "Also save when a step ends this long after the last save",
        0,
        above=True,
        may_change=True,
        training=True,
    )
    keep: int = setting(
        2, "Older ones are deleted once a newer one is whole", 1, may_change=True, training=True
    )


@dataclass(frozen=True)
class MeshConfig:
    data: int | None = setting(
        None, "Replicas of the sharded model. None: the devices left over", 1, may_change=True, local=True
    )
    fsdp: int | None = setting(
        None,
        "Ways to shard weights and Adam state. None: as many as the model allows",
        1,
        may_change=True,
        local=True,
    )
    tensor: int = setting(1, "Ways to split heads, MLP and vocabulary", 1, may_change=True, local=True)
    distributed: bool = setting(
        False,
        "Join other hosts through JAX's cluster detection (TPU slices, Slurm)",
        may_change=True,
        local=True,
    )
    coordinator: str = setting("", "`host:port` of process 0, to join by hand", may_change=True, local=True)
    processes: int | None = setting(
        None,
        "With `mesh.coordinator`: how many there are",
        1,
        needs=needs.COORDINATOR,
        may_change=True,
        local=True,
    )
    process: int | None = setting(
        None,
        "With `mesh.coordinator`: which this one is",
        0,
        needs=needs.COORDINATOR,
        may_change=True,
        local=True,
    )


@dataclass(frozen=True)
class LogConfig:
    token_ids: bool = setting(
        False, "Save each turn's context, sampled ids and log-probs with the episode", may_change=True
    )
    profile_step: int | None = setting(
        None,
        "Write a [profiler trace](accelerators.md#watching-a-run) of this RL step. Step 1 is mostly "
        "compiling",
        1,
        may_change=True,
        training=True,
    )
    wandb_project: str = setting(
        "", "Also log to Weights & Biases; needs the `wandb` extra", may_change=True, training=True
    )


@dataclass(frozen=True)
class Config:
    workdir: str = setting("runs/default", "The run's folder, local or `gs://`", may_change=True)
    seed: int = setting(0, "Fixes the order of questions and all sampling noise", 0, 2**31 - 1)
    method: str = setting("srr1", "A [built-in method](method.md#methods), or `FILE.py:NAME`", names="code")
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    retriever: RetrieverConfig = RetrieverConfig()
    agent: AgentConfig = AgentConfig()
    reward: RewardConfig = RewardConfig()
    tools: ToolsConfig = ToolsConfig()
    rollout: RolloutConfig = RolloutConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    train: TrainConfig = TrainConfig()
    loss: LossConfig = LossConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()
    log: LogConfig = LogConfig()
    options: Options = setting(  # noqa: RUF009
        Options(), "[Free settings](extending.md#your-own-settings) for your own code, under any names"
    )


def _fields(section: Any = Config, prefix: str = "") -> Iterator[tuple[str, Field]]:
    for field in fields(section):
        if is_dataclass(field.type):
            yield from _fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name + ".*" * (field.type is Options), field


FIELDS = dict(_fields())  # by dotted name
TRAITS: dict[str, Traits] = {key: field.metadata["traits"] for key, field in FIELDS.items()}


def field_of(key: str) -> str:
    """The entry of `FIELDS` and `TRAITS` that describes a setting. All options share one."""
    return f"{PREFIX}*" if key.startswith(PREFIX) else key
