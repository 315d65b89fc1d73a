"""Orbax checkpoints. A step's folder holds `weights`, `optimiser`, `run` (settings) and `model` (files)."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from srr1_jax.errors import UserError, one_line
from srr1_jax.model.folder import ModelFiles, weights_fingerprint
from srr1_jax.storage import FORMAT, check_format, locate, read_json

SAVE_SECONDS = 6 * 3600  # Orbax allows 20 minutes, too few for 91 GB on a slow disk
RL, WARM_START, BEST = "checkpoints", "warm_start", "best"  # a workdir's folders of steps


@dataclass(frozen=True)
class Checkpoint:
    path: epath.Path

    @classmethod
    def latest(cls, folder: epath.Path) -> "Checkpoint | None":
        steps = [path for path in folder.iterdir() if path.name.isdigit()] if folder.is_dir() else []
        whole = [path for path in steps if ocp.utils.is_checkpoint_finalized(path)]
        return cls(max(whole, key=lambda path: int(path.name))) if whole else None

    @classmethod
    def find(cls, place: str) -> "Checkpoint":
        """From one step's folder, a folder of steps, or a workdir."""
        path = locate(place)
        if (path / "run" / "metadata").exists() and ocp.utils.is_checkpoint_finalized(path):
            return cls(path)
        found = cls.latest(path) or cls.latest(path / RL) or cls.latest(path / WARM_START)
        if not found:
            raise UserError(f"{place} holds no whole checkpoint; give a workdir or one step's folder")
        return found

    @cached_property
    def run(self) -> dict[str, Any]:
        """`format`, `phase`, `step`, `config`, `prompt`, and the run's `identity`."""
        run = read_json(self.path / "run" / "metadata")
        check_format(self.path, run["format"])
        return run

    @cached_property
    def files(self) -> ModelFiles:
        return ModelFiles(read_json(self.path / "model" / "metadata"))

    def restore(self, item: str, like: Any) -> Any:
        """The part of `weights` or `optimiser` that `like` names, in its types and on its mesh."""
        return self._read(item, like, ocp.checkpoint_utils.construct_restore_args(like))

    def read_weight(self, name: str) -> np.ndarray:
        return self._read("weights", {name: 0}, {name: ocp.RestoreArgs(restore_type=np.ndarray)})[name]

    def check_base(self, model_path: str) -> None:
        """A LoRA checkpoint holds only adapters, which mean nothing on another base."""
        if weights_fingerprint(model_path) != self.run["identity"]["model.path"]:
            raise UserError(
                f"{self.path} holds adapters for other weights than those of model.path={model_path}"
            )

    def _read(self, item: str, like: Any, how: Any) -> Any:
        with _explained(f"cannot read {self.path / item}"), ocp.PyTreeCheckpointer() as reader:
            wanted = ocp.args.PyTreeRestore(like, restore_args=how, partial_restore=True)
            return reader.restore(self.path / item, args=wanted)


class Saver:
    """Saves in the background, and deletes an older step only once a newer one is whole."""

    def __init__(self, folder: epath.Path, keep: int, files: ModelFiles, run: dict[str, Any]) -> None:
        self._folder, self._files, self._run = folder, files, run
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(timeout_secs=SAVE_SECONDS),
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, weights: Any, optimiser: Any = None) -> None:
        if step in self._manager.all_steps():
            return
        items: dict[str, Any] = {
            "weights": ocp.args.PyTreeSave(weights),
            "run": ocp.args.JsonSave({"format": FORMAT, "step": step} | self._run),
            "model": ocp.args.JsonSave(self._files.texts),
        }
        if optimiser is not None:
            items["optimiser"] = ocp.args.PyTreeSave(optimiser)
        with self._failing():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def check(self) -> None:
        """Raise now if a save in the background has failed."""
        with self._failing():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._failing():
            self._manager.close()

    def _failing(self) -> Any:
        return _explained(f"cannot save to {self._folder}, whose earlier checkpoints are whole")


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # TensorStore raises ValueError, and Orbax wraps that in Exception
        cause = str(error.__cause__ or error).partition(" [")[0]
        raise UserError(f"{failure}: {one_line(cause)}") from error
