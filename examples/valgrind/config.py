"""The tutorial's run: questions about Valgrind's manual, where Debian and Ubuntu install it."""

from ml_collections import ConfigDict

from srr1_jax.config import preset


def get_config() -> ConfigDict:
    config = preset("documents")
    config.workdir = "runs/valgrind"
    config.retriever.corpus = "/usr/share/doc/valgrind/html"
    config.data.train = "examples/valgrind/train.csv"
    config.data.eval = "examples/valgrind/test.csv"
    return config
