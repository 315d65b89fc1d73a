"""Attention on a mesh, over a tree or over a paged cache. Each device runs its platform's kernel alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from srr1_jax.model.kernels import NOWHERE, PAGE, Heads, kernels_of
from srr1_jax.model.sharding import ROW_AXES, sharding_on
from srr1_jax.platform import Platform

Cache = tuple[Any, ...]  # the arrays of a pool of pages, laid out as the platform's kernel wants them
FlatQueries = Float[Array, "tokens heads dim"]
FlatKeys = Float[Array, "tokens kv_heads dim"]


class Sequences(NamedTuple):
    """Rows of consecutive tokens, each row from one sequence. Only the `live` ones are written and attend."""

    tables: Int[Array, "_ pages"]  # each row's pages in the cache
    positions: Int[Array, "_ _"]
    live: Bool[Array, "_ _"]


@dataclass(frozen=True)
class Attention:
    platform: Platform
    mesh: Any
    heads: Heads

    def over_tree(
        self,
        asking: Int[Array, "rows queries"],
        places: Int[Array, "rows tokens"],
        ends: Int[Array, "rows tokens"],
    ) -> Callable[[Array, Array, Array], Array]:
        """A function of queries at the places `asking`, and of all tokens' keys and values."""
        tree, _ = kernels_of(self.platform)
        rows, heads = PartitionSpec(ROW_AXES), PartitionSpec(ROW_AXES, None, "tensor")

        def by_row(function: Callable, specs: Any, result: PartitionSpec) -> Callable:
            def on_device(*arguments: Any) -> Any:
                return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], arguments)))

            return self._on_each_device(on_device, specs, result)

        plan = by_row(partial(tree.plan, self.platform, self.heads), rows, rows)(asking, places, ends)
        return partial(by_row(partial(tree.attend, self.platform), (rows, heads, heads, heads), heads), plan)

    def abstract_cache(self, layers: int, pages: int) -> Cache:
        _, paged = kernels_of(self.platform)
        like = partial(
            jax.ShapeDtypeStruct, dtype=self.heads.dtype, sharding=sharding_on(self.mesh, paged.spec)
        )
        return tuple(map(like, paged.shapes(layers, pages, self.heads)))

    def over_cache(self, *views: Sequences) -> Callable[..., tuple[Array, Cache]]:
        """A function of (cache, layer, queries, keys, values) that writes the live tokens, and then attends.

        Tokens are flat. Each view cuts the first of them into rows, and no token is live in two views. So 40
        slots can ride in a batch of 16-token pieces: as 40 rows of 1, while its first three rows are idle.
        All tokens are written before any attends, so one call can hold consecutive pieces of one sequence.
        """
        _, paged = kernels_of(self.platform)
        plans = [
            paged.plan(self.platform, self.heads, view.tables, jnp.where(view.live, view.positions + 1, 0))
            for view in views
        ]
        pages = [
            jnp.where(view.live, jnp.take_along_axis(view.tables, view.positions // PAGE, 1), NOWHERE)
            for view in views
        ]
        written = overlay(views, pages), overlay(views, [view.positions % PAGE for view in views])

        def attend(
            cache: Cache, layer: Array, queries: FlatQueries, keys: FlatKeys, values: FlatKeys
        ) -> tuple[FlatQueries, Cache]:
            cache, attended = paged.write(cache, layer, *written, keys, values), []
            for view, plan in zip(views, plans, strict=True):
                rows = queries[: view.live.size].reshape(*view.live.shape, *queries.shape[1:])
                attended.append(paged.attend(self.platform, plan, cache, layer, rows))
            return overlay(views, attended), cache

        heads = PartitionSpec(None, "tensor")
        return self._on_each_device(attend, (paged.spec, PartitionSpec(), *[heads] * 3), (heads, paged.spec))

    def _on_each_device(self, function: Callable, specs: Any, results: Any) -> Callable:
        scoped = jax.named_scope("attention")(function)
        return jax.shard_map(scoped, mesh=self.mesh, in_specs=specs, out_specs=results, check_vma=False)


def overlay(views: tuple[Sequences, ...], values: list[Array]) -> Array:
    """Each view's values for its (rows, tokens) as one flat array: the first's, but where another is live."""

    def cover(under: Array, pair: tuple[Sequences, Array]) -> Array:
        live, over = pair[0].live.reshape(-1, *[1] * (under.ndim - 1)), pair[1]
        padding = [(0, len(under) - len(over))] + [(0, 0)] * (under.ndim - 1)
        return jnp.where(jnp.pad(live, padding), jnp.pad(over, padding), under)

    flat = [x.reshape(-1, *x.shape[2:]) for x in values]
    return reduce(cover, zip(views[1:], flat[1:], strict=True), flat[0])
