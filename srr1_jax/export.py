"""A checkpoint as a folder that `transformers` loads."""

import tempfile
from pathlib import Path

import jax
import numpy as np

from srr1_jax.checkpoint import Checkpoint
from srr1_jax.config import Config, MeshConfig
from srr1_jax.errors import UserError
from srr1_jax.evaluation.policy import policy_prompt
from srr1_jax.model.layout import abstract_weights, only
from srr1_jax.model.sharding import make_mesh
from srr1_jax.model.weights import export_weights, load_weights
from srr1_jax.storage import is_remote

CARD = """---
library_name: transformers
tags: [srr1-jax]
---

# {base}, trained with srr1-jax

Method `{method}`, after {phase} step {step}. `prompt.txt` holds the instructions that it was trained with.
The base model's licence applies to these weights.

**Plain `generate` does not search, and does not drop documents.** Under the `srr1` method this model stops at
`</query>`, is shown `<documents>…</documents>`, writes `<documents_refine>…</documents_refine>`, and goes on
with those documents removed from its context. A loop that keeps them shows it contexts that it never met in
training. To run it as it was trained:

    srr1 ask --config.model.path=THIS_FOLDER --config.agent.prompt_file=THIS_FOLDER/prompt.txt \\
        --config.method={method} --config.retriever.corpus=YOUR_CORPUS --config.retriever.top_k={top_k} \\
        --config.agent.document_tokens={document_tokens} "Your question"
"""


def export(checkpoint: Checkpoint, config: Config, output: str, dtype: str = "float32") -> None:
    """float32 is exact. bfloat16 halves the size, and is what an accelerator sampled from in training."""
    folder = Path(output).expanduser().resolve()
    if is_remote(output) or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        raise UserError(f"--output must be a new or empty local folder, and {output} is not")
    architecture = checkpoint.files.architecture(config.model)
    on_host = make_mesh(MeshConfig(), architecture, jax.devices("cpu")[:1])
    frozen = only(abstract_weights(architecture, on_host, np.float32), architecture, trained=False)
    if frozen:
        checkpoint.check_base(config.model.path)

    def read(name: str) -> np.ndarray:
        if name in frozen:
            return np.asarray(load_weights(config.model.path, {name: frozen[name]})[name])
        return checkpoint.read_weight(name)

    base = config.model.path
    card = CARD.format(
        base=Path(base).name if Path(base).is_absolute() else base,
        method=Path(config.method).name,
        top_k=config.retriever.top_k,
        document_tokens=config.agent.document_tokens,
        **checkpoint.run,
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        partial = Path(scratch) / "model"
        partial.mkdir()
        export_weights(partial, checkpoint.files, architecture, read, dtype)
        (partial / "prompt.txt").write_text(policy_prompt(config, checkpoint) + "\n", encoding="utf-8")
        (partial / "README.md").write_text(card, encoding="utf-8")
        partial.replace(folder)
