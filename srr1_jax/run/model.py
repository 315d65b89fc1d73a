"""The model that a command uses: what `model.path` names, or a checkpoint."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

from etils import epath

from srr1_jax.config import ModelConfig
from srr1_jax.errors import UserError
from srr1_jax.model.architecture import Weights
from srr1_jax.model.runtime import Runtime
from srr1_jax.model.start import Start
from srr1_jax.run import stages
from srr1_jax.run.checkpoint import Checkpoint
from srr1_jax.run.identity import recipe_and_seed
from srr1_jax.run.stages import SavedStep, StartRecord, Stored
from srr1_jax.system.digests import digest
from srr1_jax.system.hosts import on_each_host, on_leader


class Model:
    """Knows which weights it stands for before they load. Every host uses it together.

    A run that trains gives its `workdir`, which pins the weights that it began with.
    """

    def __init__(
        self,
        settings: ModelConfig,
        seed: int,
        checkpoint: Checkpoint | None = None,
        *,
        workdir: epath.Path | None = None,
    ) -> None:
        self._settings, self._seed, self.checkpoint = settings, seed, checkpoint
        self.start_record: StartRecord | None = None  # for checkpoints to hold; `keep_start` makes it
        resumed = stages.resumed_start(workdir, settings.path) if workdir else None
        if resumed:
            self._names, self._parts = resumed
        self.files = checkpoint.files if checkpoint else stages.files_of(self._parts)

    def at(self, checkpoint: Checkpoint | None) -> Self:
        """A checkpoint that was trained from this model, with the base as it was read."""
        trained = copy(self)
        trained.checkpoint = checkpoint
        return trained

    @property
    def base(self) -> str:
        """`model.path`, pinned to a hub model's commit or an earlier run's step."""
        return self._names[0]

    @property
    def base_identity(self) -> str:
        return _joined(self._identities)

    @property
    def identity(self) -> str:
        if not self.checkpoint:
            return digest([self.base_identity, self.files.texts])
        adapters: list[str | float] = []
        if self._settings.lora_rank:
            frozen = self._identities[: len(self._start().merged_parts)]
            adapters = [_joined(frozen), self._settings.lora_alpha]
        return digest([self.checkpoint.identity, self.files.texts, adapters])

    @property
    def sources(self) -> dict[str, str | int]:
        """Where the weights are from, for people."""
        if self.checkpoint:
            path, run = str(self.checkpoint.path), self.checkpoint.run
        elif isinstance(last := self._parts[-1], SavedStep):
            path, run = self.base, last.checkpoint.run
        else:
            return {"weights": self.base, "phase": "untrained", "step": 0}
        return {"weights": path, "phase": run["phase"], "step": run["step"]} | recipe_and_seed(
            run["identity"]
        )

    def is_in_place(self) -> bool:
        """Whether the base can be read again as it was. A run needs it only while it starts."""
        try:
            return self._read_identities() == self._identities
        except UserError, FileNotFoundError:
            return False

    def keep_start(self, workdir: epath.Path) -> None:
        """Keep what is needed of earlier runs in `workdir`, which this run must hold, and read it there."""
        names, identities = self._names, self._identities
        self.start_record = record = on_leader(lambda: stages.keep(workdir, names, self._parts, identities))
        if record:
            self._parts = [
                replace(part, checkpoint=Checkpoint.find(kept["path"]))
                if isinstance(part, SavedStep)
                else part
                for part, kept in zip(self._parts, record["parts"], strict=True)
            ]

    def load_base(self, wanted: Weights) -> Weights:
        """The `wanted` weights as they were before any training in this run."""
        if not wanted:
            return {}
        expected, weights = self._identities, self._start().load(wanted)
        if self._read_identities() != expected:
            raise UserError(f"the weights in {self.base} changed while they were read; run the command again")
        return weights

    def load_trained(self, wanted: Weights) -> Weights:
        if not self.checkpoint:
            return self.load_base(wanted)
        _ = self.checkpoint.identity  # now, since its run may later delete or replace it
        return self.checkpoint.restore("weights", wanted)

    def load(self, runtime: Runtime) -> Weights:
        """All the weights in the compute type, with no optimiser."""
        return self.load_base(runtime.frozen()) | self.load_trained(runtime.trained(runtime.sizes.dtype))

    @cached_property
    def _parts(self) -> list[Stored]:
        if self.checkpoint:
            return [*stages.began_from(self.checkpoint, self._settings.path), SavedStep.of(self.checkpoint)]
        return stages.parts_of(self._settings.path)

    @cached_property
    def _names(self) -> list[str]:
        return stages.names_of(self._settings.path, self._parts)

    @cached_property
    def _identities(self) -> list[str]:
        leaders = on_leader(lambda: self._parts[-1].path)

        def fetch() -> None:
            # The hosts looked for a live run's latest step before they could talk, and may differ.
            last = self._parts[-1]
            if not self.checkpoint and isinstance(last, SavedStep) and last.path != leaders:
                self._parts = stages.parts_of(leaders)
            for part in self._parts:
                stages.fetch(part)

        on_each_host(fetch)
        return self._read_identities()

    def _read_identities(self) -> list[str]:
        first, *others = on_each_host(lambda: [stages.identity_of(part) for part in self._parts])
        if any(other != first for other in others):
            raise UserError(
                f"the hosts hold different weights for {self._settings.path}; give each the same files"
            )
        return first

    def _start(self) -> Start:
        return Start(self._parts, self._settings, self._seed)


def _joined(identities: list[str]) -> str:
    return identities[0] if len(identities) == 1 else digest(identities)
