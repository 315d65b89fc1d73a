"""The three jitted programs of an update: score rows, add their gradient, and apply the sum."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from srr1_jax.config import LossConfig, TrainConfig
from srr1_jax.memory import Sizes, logit_chunk
from srr1_jax.model.architecture import Architecture, Weights
from srr1_jax.model.attention import WIDE_VECTORS
from srr1_jax.model.decoder import Decoder, Part, token_logits
from srr1_jax.model.projection import flat
from srr1_jax.model.sharding import ROW_AXES, constrain, weight_spec
from srr1_jax.model.tree_attention import tree_attention
from srr1_jax.training.loss import Signals, grpo_loss
from srr1_jax.training.tree import Rows

Hidden = Float[Array, "rows entries embed"]
PerEntry = Float[Array, "rows entries"]
Optimiser = dict[str, Any]  # Adam's count, mu and nu
MEASURES = ("logprob", "entropy", "kl", "clip_fraction")


@dataclass(frozen=True)
class Trainer:
    """All that fixes the programs."""

    architecture: Architecture
    mesh: Mesh
    dtype: Any
    tokenizer_size: int
    remat_above: int  # longer rows recompute each layer in the backward pass
    loss: LossConfig

    @classmethod
    def sized(
        cls, architecture: Architecture, mesh: Mesh, sizes: Sizes, tokenizer_size: int, loss: LossConfig
    ) -> "Trainer":
        return cls(
            architecture, mesh, sizes.dtype, tokenizer_size, 0 if sizes.remat else sizes.row_tokens, loss
        )

    def scored_states(self, weights: Weights, rows: Rows, live: int) -> tuple[Hidden, Array]:
        """The final state at each entry's source, and the head that turns it into logits.

        Only each row's first `live` tokens take the backward pass.
        """
        size, decoder = rows.tokens.shape[1], Decoder(self.architecture, weights, self.dtype, self.mesh)
        parts = [self._part(rows, at) for at in (slice(0, live), slice(live, size)) if at.start < at.stop]
        hidden, _ = decoder(parts, remat=size > self.remat_above)
        return jax.vmap(lambda row, sources: row[sources])(hidden, rows.sources), decoder.head()

    def _part(self, rows: Rows, at: slice) -> Part:
        heads_per_key = self.architecture.heads // self.architecture.kv_heads
        over_tree = tree_attention(rows.places[:, at], rows.places, rows.ends, self.mesh, heads_per_key)

        def attend(cache: None, layer: Array, queries: Array, *keys_values: Array) -> tuple[Array, None]:
            # Constant tokens also fill what room the live ones leave in their part.
            constant = rows.constant[:, :, None, None] == 1
            keys, values = (jnp.where(constant, jax.lax.stop_gradient(x), x) for x in keys_values)
            return over_tree(cache, layer, queries, keys, values)

        return Part(rows.tokens[:, at], rows.positions[:, at], attend)

    def logprobs(
        self, hidden: Hidden, head: Array, targets: Array, temperature: Array
    ) -> tuple[PerEntry, PerEntry]:
        """The targets' log-probs, and the entropy at each."""
        logits = token_logits(flat(hidden), head, temperature, self.tokenizer_size)
        logits = constrain(logits, self.mesh, PartitionSpec(ROW_AXES, "tensor"))
        # Not log_softmax: as the logits' only reader, a CPU would fuse it with their matmul, at half speed.
        log_mass = jax.nn.logsumexp(logits, -1)
        chosen = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1) == targets.reshape(-1, 1)
        logprob, logprobs = jnp.where(chosen, logits, 0).sum(-1) - log_mass, logits - log_mass[:, None]
        entropy = -jnp.sum(jnp.exp(logprobs) * jnp.maximum(logprobs, -1e30), -1)
        return logprob.reshape(targets.shape), entropy.reshape(targets.shape)

    @jax.named_scope("logits")
    def over_chunks(
        self, body: Callable, rows: Rows, inputs: Any, totals: Any, outputs: Any
    ) -> tuple[Any, Any]:
        """Run `body(totals, chunk of inputs) -> (totals, chunk of outputs)` over the entries in use only."""
        size = math.gcd(rows.entries.shape[1], logit_chunk(self.mesh.devices.flat[0].platform))

        def run_chunk(index: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size, 1), inputs)
            totals, new = body(state[0], chunk)
            write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * size, axis=1)
            return totals, jax.tree.map(write, state[1], new)

        return jax.lax.fori_loop(
            0, -(-(rows.entries >= 0).sum(1).max() // size), run_chunk, (totals, outputs)
        )

    def sharded(self, weights: Weights) -> Weights:
        axes = self.architecture.axes()
        return {
            name: constrain(weight, self.mesh, weight_spec(axes[name])) for name, weight in weights.items()
        }

    def on_every_host(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: constrain(x, self.mesh, PartitionSpec()), tree)


@partial(jax.jit, static_argnames="trainer", compiler_options=WIDE_VECTORS)
def score(trainer: Trainer, weights: Weights, rows: Rows, temperature: Array) -> PerEntry:
    hidden, head = trainer.scored_states(weights, rows, rows.tokens.shape[1])

    def score_chunk(_: None, chunk: tuple[Hidden, Array]) -> tuple[None, PerEntry]:
        return None, trainer.logprobs(chunk[0], head, chunk[1], temperature)[0]

    empty = jnp.zeros(rows.targets.shape)
    return trainer.on_every_host(
        trainer.over_chunks(score_chunk, rows, (hidden, rows.targets), None, empty)[1]
    )


@partial(
    jax.jit, static_argnames=("trainer", "live"), donate_argnames="gradient", compiler_options=WIDE_VECTORS
)
def accumulate(
    trainer: Trainer,
    live: int,
    trained: Weights,
    frozen: Weights,
    gradient: Weights,
    rows: Rows,
    signals: Signals,
    temperature: Array,
) -> tuple[Weights, Array, dict[str, PerEntry]]:
    """`gradient` plus these rows' part of it; their part of the loss; and measures of each entry.

    The loss is a sum over entries, so each chunk of logits is differentiated as soon as it is made. Logits
    are never stored and never computed twice.
    """
    (hidden, head), pull_back = jax.vjp(
        lambda trained: trainer.scored_states(frozen | trained, rows, live), trained
    )
    head_is_trained = not trainer.architecture.lora_rank

    def chunk_loss(hidden: Hidden, head: Array, targets: Array, signals: Signals) -> tuple[Array, dict]:
        logprobs, entropy = trainer.logprobs(hidden, head, targets, temperature)
        loss, measures = grpo_loss(logprobs, signals, trainer.loss)
        return loss, measures | {"logprob": logprobs, "entropy": entropy}

    def add_chunk(totals: tuple[Array, Array], chunk: tuple[Hidden, Array, Signals]) -> tuple[Any, Any]:
        differentiate = jax.value_and_grad(chunk_loss, (0, 1), has_aux=True)
        (loss, measures), (d_hidden, d_head) = differentiate(chunk[0], head, *chunk[1:])
        return (totals[0] + loss, totals[1] + d_head if head_is_trained else totals[1]), (d_hidden, measures)

    totals = jnp.zeros(()), jnp.zeros(head.shape if head_is_trained else ())
    outputs = jnp.zeros_like(hidden), dict.fromkeys(MEASURES, jnp.zeros(rows.targets.shape))
    (loss, d_head), (d_hidden, measures) = trainer.over_chunks(
        add_chunk, rows, (hidden, rows.targets, signals), totals, outputs
    )
    (added,) = pull_back((d_hidden, jnp.broadcast_to(d_head, head.shape).astype(head.dtype)))
    loss, measures = trainer.on_every_host((loss, measures))
    return trainer.sharded(optax.tree.add(gradient, added)), loss, measures


@partial(jax.jit, static_argnames=("trainer", "config"), donate_argnames=("trained", "optimiser"))
def apply(
    trainer: Trainer,
    config: TrainConfig,
    trained: Weights,
    optimiser: Optimiser,
    gradient: Weights,
    learning_rate: Array,
) -> tuple[Weights, Optimiser, Array]:
    """One AdamW step on the clipped gradient, and its norm. If that is not finite, nothing changes."""
    norm = optax.tree.norm(gradient)
    gradient = optax.tree.scale(config.max_grad_norm / jnp.maximum(norm, config.max_grad_norm), gradient)
    adam = optax.scale_by_adam(config.adam_b1, config.adam_b2)
    direction, state = adam.update(gradient, optax.ScaleByAdamState(**optimiser))
    moved = jax.tree.map(lambda w, d: w - learning_rate * (d + config.weight_decay * w), trained, direction)
    trained, optimiser = optax.tree.where(jnp.isfinite(norm), (moved, state._asdict()), (trained, optimiser))
    moments = {name: trainer.sharded(optimiser[name]) for name in ("mu", "nu")}
    count, norm = trainer.on_every_host((optimiser["count"], norm))
    return trainer.sharded(trained), moments | {"count": count}, norm
