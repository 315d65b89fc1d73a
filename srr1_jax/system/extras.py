"""The optional dependencies, each of which an extra installs."""

from importlib.util import find_spec

from srr1_jax.errors import UserError

MODULES = {
    "dense": ("sentence_transformers", "faiss"),
    "documents": ("xberg",),
    "serve": ("fastapi", "uvicorn"),
}


def require(extra: str, needed_by: object) -> None:
    if not all(map(find_spec, MODULES[extra])):
        raise UserError(f'{needed_by} needs the {extra} extra: in a clone, run pip install -e ".[{extra}]"')
