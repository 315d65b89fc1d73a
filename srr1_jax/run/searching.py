"""Opening a run's retriever on every host."""

from collections.abc import Sequence

from srr1_jax.config import Config
from srr1_jax.config.inputs import is_pooled, retriever_config
from srr1_jax.config.loading import presets_with
from srr1_jax.data.passages import NoParagraphs
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError
from srr1_jax.retrieval import Retriever, open_retriever, reads_corpus
from srr1_jax.retrieval.backends import ready
from srr1_jax.retrieval.own import OwnRetriever
from srr1_jax.run.registry import Registry
from srr1_jax.system.calls import CallPool
lazy from srr1_jax.system.hosts import on_each_host, on_leader


class NoCorpus:
    """A user's own agent may never search, so it hears that there is no corpus only when it does."""

    description, identity = "there are no passages", ":none"

    def __init__(self, error: NoParagraphs) -> None:
        self._error = error

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        raise self._error

    def close(self) -> None:
        pass


def start_retriever(config: Config, registry: Registry) -> Retriever:
    """The first host builds a missing index; only then do the others look for it."""
    opened: list[Retriever] = []
    settings = config.retriever

    def start() -> None:
        if not opened:
            opened.append(open_alone(config, registry))

    try:
        on_leader(start)
    except NoParagraphs as error:
        if ":" not in config.method or not is_pooled(config):
            raise
        return NoCorpus(error)
    on_each_host(start)
    (retriever,) = opened
    if not settings.is_indexed:
        return retriever
    is_ignored = settings.corpus and settings.index and not reads_corpus(settings, retriever)
    if is_ignored and not presets_with("retriever.corpus", settings.corpus):
        retriever.close()
        raise UserError(f"{settings.index} is an index of your own, so retriever.corpus must be empty")
    if len(set(on_each_host(lambda: retriever.identity))) > 1:
        retriever.close()
        raise UserError("the hosts do not all read the same retriever.corpus; give each the same files")
    return retriever


def open_alone(config: Config, registry: Registry) -> Retriever:
    """The retriever for this process, with no regard to other hosts."""
    is_own = ":" in config.retriever.backend
    return _open_own(config, registry) if is_own else open_retriever(retriever_config(config))


def _open_own(config: Config, registry: Registry) -> Retriever:
    """A class or a function is given the config, and makes the retriever."""
    name = config.retriever.backend
    backend = registry.load(name, "retriever.backend")
    if isinstance(backend, type) or (callable(backend) and not hasattr(backend, "search")):
        backend = CallPool("tools", 1, None).submit(f"making retriever {name}", backend, config).result()
    calls = CallPool("tools", config.tools.concurrency, config.tools.timeout)
    identity = f"{registry.identity(name)}:{getattr(backend, 'identity', '')}"
    return ready(OwnRetriever(backend, name, identity, calls), config.retriever)
