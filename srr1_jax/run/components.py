"""All that a config names, as objects. Training, evaluation and `ask` begin here, and meet no more names."""

from functools import cached_property

from jax.typing import DTypeLike

from srr1_jax.config import Config
from srr1_jax.config.inputs import portable_settings
from srr1_jax.config.loading import changed
from srr1_jax.errors import UserError
from srr1_jax.model.architecture import Weights
from srr1_jax.model.folder import ModelFiles
from srr1_jax.model.runtime import Runtime
from srr1_jax.rollout.rollouts import Rollouts
from srr1_jax.run.checkpoint import Checkpoint
from srr1_jax.run.inherited import read_prompts
from srr1_jax.run.model import Model
from srr1_jax.run.registry import Registry
from srr1_jax.run.searching import start_retriever
from srr1_jax.system.calls import CallPool
from srr1_jax.system.hosts import on_leader
from srr1_jax.system.storage import locate


class Components:
    """Making them checks them, the quickest first, and loads no weights. Every host does so together."""

    def __init__(
        self,
        config: Config,
        registry: Registry,
        checkpoint: Checkpoint | None = None,
        *,
        training: bool = False,
        files: ModelFiles | None = None,
    ) -> None:
        """`files` stand in for the model's own config and tokenizer."""
        prompts = read_prompts(config, registry, checkpoint)
        self.agents = {name: registry.agent(name, config, prompt) for name, prompt in prompts.items()}
        self.agent = self.agents[config.method]
        self.model = Model(
            config.model, config.seed, checkpoint, workdir=locate(config.workdir) if training else None
        )
        self.registry = registry
        # A run goes on with the commit of a hub model with which it began.
        self.config = config = changed(config, {"model.path": self.model.base}) if training else config
        self.settings = portable_settings(config)  # now, while every file is where the config says
        self.runtime = Runtime.start(config, files or self.model.files, training=training)
        if training and len(self.runtime.tokenizer.chat(self.agent.prompt, "")) >= config.agent.max_tokens:
            raise UserError(f"the prompt alone fills agent.max_tokens ({config.agent.max_tokens}); raise it")
        self.retriever = start_retriever(config, registry)
        self.corpus_identity = on_leader(lambda: self.retriever.identity)
        self.search = lambda queries: self.retriever.search(queries, config.retriever.top_k)
        self.tools = CallPool("tools", config.tools.concurrency, config.tools.timeout)
        self.rewards = CallPool("reward", config.reward.concurrency, config.reward.timeout)
        self.rollouts = Rollouts(self.runtime, config.agent.max_tokens, self.search, self.tools, self.rewards)

    def close(self) -> None:
        self.retriever.close()

    @cached_property
    def frozen(self) -> Weights:
        """The weights that training leaves alone. They are read once, and then the model's folder may go."""
        return self.model.load_base(self.runtime.frozen())

    def trained(self, checkpoint: Checkpoint | None, dtype: DTypeLike = "float32") -> Weights:
        """The other weights, as a checkpoint of this run has them or, without one, as the run began."""
        return self.model.at(checkpoint).load_trained(self.runtime.trained(dtype))

    def weights(self, checkpoint: Checkpoint | None) -> Weights:
        """All the weights, in the type in which they are sampled."""
        return self.frozen | self.trained(checkpoint, self.runtime.sizes.dtype)
