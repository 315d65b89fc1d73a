"""A checkpoint as a folder that `transformers` or PEFT loads."""

import json
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np

from srr1_jax.agents import METHODS, research, search_r1, srr1
from srr1_jax.config import Config, ModelConfig
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError
from srr1_jax.model import peft
from srr1_jax.model.architecture import is_adapter
from srr1_jax.model.folder import INDEX, SMALL_FILES, ModelFiles, cached_revisions, is_local
from srr1_jax.model.portable import portable_files
from srr1_jax.model.start import Start
from srr1_jax.model.weights import export_weights
from srr1_jax.run.checkpoint import Checkpoint
from srr1_jax.run.exported import PROMPT, SETTINGS, exported_settings
from srr1_jax.run.inherited import SAVED_PROMPT, read_prompts
from srr1_jax.run.registry import Registry
from srr1_jax.run.stages import KEPT, SavedStep, began_from
from srr1_jax.system.progress import say
from srr1_jax.system.storage import is_remote, writing

UNFINISHED = "unfinished-export"  # a folder inside the output, for as long as that is not whole
WRITTEN = (
    *SMALL_FILES,
    INDEX,
    "model-*-of-*.safetensors",
    peft.CONFIG,
    peft.WEIGHTS,
    PROMPT,
    SETTINGS,
    "README.md",
)
Writer = Callable[[Path, ModelFiles], str]  # fills a folder, and returns a note on what rounding lost

CARD = """---
library_name: {library}
tags: [srr1-jax]
---

# {base}, trained with srr1-jax

Trained under the method `{trained}`, up to {phase} step {step}.
The base model's licence applies to these weights. {rounding}

{caveat}

{layout}To serve it under `{method}` behind OpenAI's chat API, with the instructions in `prompt.txt`
and the limits in `srr1.json`:

    srr1 serve {flags}

`srr1 ask`, with the same arguments, answers in a terminal.
"""
LAYOUT = """After each query, the model expects up to {top_k} passages of about {words} words,
cut to {tokens} tokens in all, and laid out as in this Python string:

    {example!r}

"""
RENDER = {
    "srr1": srr1.render,
    "srr1_keep": srr1.render,
    "search_r1": search_r1.render,
    "research": research.render,
}
ANY_METHOD = """A method is the loop around the model: it lays out the prompt, and makes any searches.
Plain `generate` does neither."""
DROPS_DOCUMENTS = """\
**Plain `generate` does not search, and does not drop documents.** Under the `srr1` method this model stops at
`</query>`, is shown `<documents>…</documents>`, writes `<documents_refine>…</documents_refine>`, and goes on
with those documents removed from its context. A loop that keeps them shows it contexts that it never met in
training."""


def export(
    checkpoint: Checkpoint, config: Config, output: str, dtype: str = "float32", *, adapter: bool = False
) -> None:
    """Write the whole model with any adapters merged, or with `adapter` only those, as a PEFT folder.

    float32 is exact. bfloat16 halves the size, and is what an accelerator sampled from in training.
    """
    folder = Path(output).expanduser().resolve()
    if is_remote(output):
        raise UserError(f"--output must be a local folder, and {output} is not; upload the export afterwards")
    _check_free(folder)
    write = (_adapter_writer if adapter else _model_writer)(checkpoint, config.model, dtype)
    files = portable_files(checkpoint.files, config.eval)
    with writing(folder), _filling(folder) as partial:
        rounding = write(partial, files)
        card = _card(checkpoint, config, rounding, "peft" if adapter else "transformers")
        (partial / SETTINGS).write_text(
            json.dumps(exported_settings(config), indent=2) + "\n", encoding="utf-8"
        )
        (partial / PROMPT).write_text(_prompt(checkpoint, config) + "\n", encoding="utf-8")
        (partial / "README.md").write_text(card, encoding="utf-8")
    if rounding:
        say(rounding)


def _model_writer(checkpoint: Checkpoint, settings: ModelConfig, dtype: str) -> Writer:
    architecture, rounds = checkpoint.files.architecture(settings), dtype != "float32"
    frozen = Start(began_from(checkpoint, settings.path), ModelConfig()) if settings.lora_rank else None
    before = (frozen or _start_at_hand(checkpoint, settings.path)) if rounds else None

    def read(name: str) -> np.ndarray:
        if frozen and not is_adapter(name):
            return frozen.read(name, architecture.shapes()[name])
        return checkpoint.read_weight(name)

    def write(folder: Path, files: ModelFiles) -> str:
        lost = export_weights(folder, files, architecture, read, dtype, before)
        return _rounding_note(dtype, lost if before else None) if rounds else ""

    return write


def _adapter_writer(checkpoint: Checkpoint, settings: ModelConfig, dtype: str) -> Writer:
    if not settings.lora_rank:
        raise UserError(f"{checkpoint.path} holds full weights and no adapter; export it without --adapter")
    parts = [*began_from(checkpoint, settings.path), SavedStep.of(checkpoint, settings.lora_alpha)]
    if isinstance(parts[0], SavedStep):
        raise UserError(
            f"the adapters in {checkpoint.path} were trained on an earlier run's full weights, which PEFT "
            "cannot name as a base; export the whole model, without --adapter"
        )

    def write(folder: Path, files: ModelFiles) -> str:
        peft.export_adapter(folder, files, files.architecture(settings), parts, dtype)
        return ""

    return write


def _prompt(checkpoint: Checkpoint, config: Config) -> str:
    if (config.agent.prompt_file, config.method) == (SAVED_PROMPT, checkpoint.run["config"]["method"]):
        return checkpoint.run["prompt"]  # without importing a method that only the checkpoint names
    return read_prompts(config, Registry(), checkpoint)[config.method]


def _start_at_hand(checkpoint: Checkpoint, path: str) -> Start | None:
    """The weights that a run of all the weights began with, if they need no download."""

    def is_at_hand(place: str) -> bool:
        return is_remote(place) or place in cached_revisions(place)

    if record := checkpoint.run.get("start"):
        on_hub = [part["path"] for part in record["parts"] if not Path(part["path"]).is_absolute()]
        candidates = [path] * all(map(is_at_hand, on_hub))
    else:
        candidates = [path] if is_local(path) else cached_revisions(path)
    for candidate in candidates:
        with suppress(UserError):
            return Start(began_from(checkpoint, candidate), ModelConfig())
    return None


def _rounding_note(dtype: str, lost: float | None) -> str:
    share = "an unknown share (the base model is not at hand)" if lost is None else f"{lost:.0%}"
    return f"Rounding to {dtype} lost {share} of what training changed in the weights; float32 loses none."


def _card(checkpoint: Checkpoint, config: Config, rounding: str, library: str = "transformers") -> str:
    run, method = checkpoint.run, Path(config.method).name
    trained = Path(run["config"]["method"]).name
    caveat = DROPS_DOCUMENTS if trained == "srr1" else ANY_METHOD
    if method not in METHODS:
        caveat += f"\n\nThe code of `{method}` is not in this folder, nor a part of srr1-jax."
    flags, retriever, layout = ["--checkpoint THIS_FOLDER"], config.retriever, ""
    flags += [shlex.quote(f"--config.method={method}")] * (method not in METHODS)
    flags += ["--config.retriever.corpus=YOUR_DOCUMENTS"] * (method != "no_rag")
    if method in RENDER:
        layout = LAYOUT.format(
            top_k=retriever.top_k,
            words=retriever.passage_words,
            tokens=config.agent.document_tokens,
            example=RENDER[method]([Passage("TITLE", "TEXT")] * 2),
        )
    return CARD.format(
        library=library,
        base=_base_name(checkpoint, config.model.path),
        trained=trained,
        phase=run["phase"],
        step=run["step"],
        rounding=rounding,
        caveat=caveat,
        method=method,
        layout=layout,
        flags=" ".join(flags),
    )


def _base_name(checkpoint: Checkpoint, path: str) -> str:
    """The model that training began with, without the folders that it lay in."""
    if record := checkpoint.run.get("start"):
        path = record["parts"][0]["path"]
        if Path(path).parent.name == KEPT:
            return "An earlier run's model"
    return Path(path).name if is_local(path) or Path(path).is_absolute() else path


def _check_free(folder: Path) -> None:
    """What a killed export left does not count, nor the lost+found of a freshly formatted disk."""
    left = {folder / UNFINISHED, *_written(folder)} if (folder / UNFINISHED).is_dir() else set()
    if folder.is_file() or set(folder.glob("*")) - left - {folder / "lost+found"}:
        raise UserError(f"--output must be a new or empty folder, and {folder} is not")


def _written(folder: Path) -> list[Path]:
    return [file for pattern in WRITTEN for file in folder.glob(pattern)]


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Gives a scratch folder whose files then move into `folder`, which may be a mount point.

    The config moves last, as nothing loads a folder without it.
    """
    scratch = folder / UNFINISHED / "model"

    def clear() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        for file in _written(folder):
            file.unlink()

    _check_free(folder)  # another export may have finished there meanwhile
    scratch.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        lock = filelock.FileLock(scratch.parent / "lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"another export is writing to {folder}; let it finish") from None
        stack.callback(shutil.rmtree, scratch.parent)
        stack.callback(lock.release)  # first, since NFS cannot remove a folder with an open file
        clear()
        scratch.mkdir()
        try:
            yield scratch
            for file in sorted(scratch.iterdir(), key=lambda file: file.name in ("config.json", peft.CONFIG)):
                file.replace(folder / file.name)
        except BaseException:
            clear()
            raise
