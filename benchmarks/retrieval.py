"""How an index scales, and how often and how fast a back end finds what answers a question.

python benchmarks/retrieval.py scale --questions musique_dev.jsonl --corpus passages.jsonl
python benchmarks/retrieval.py recall --questions musique_dev.jsonl --corpus passages.jsonl
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from srr1_jax import data
from srr1_jax.agents.answers import contains_answer
from srr1_jax.config import RetrieverConfig
from srr1_jax.episode import Hop, Passage
from srr1_jax.retrieval import build_index, open_retriever
from srr1_jax.retrieval.corpus import read_corpus

TOP_K = 5
QUERIES_PER_CALL = 32
TITLE_WORDS, TEXT_WORDS = 3, 100
Target = tuple[str, Callable[[Passage], bool]]  # a query, and whether a passage is right for it


def write_corpus(sample: str, path: Path, size: int) -> None:
    """Passages of words drawn with their frequencies in `sample`.

    A word seen there once stands for the unseen ones, and gets a suffix from a Zipf law, so that the
    vocabulary keeps growing with the corpus as real text's does.
    """
    passages = read_corpus(RetrieverConfig(corpus=sample))
    running = np.array([word for passage in passages for word in passage.text.split()], dtype=object)
    vocabulary: dict[str, int] = {}
    ids = np.array([vocabulary.setdefault(word, len(vocabulary)) for word in running])
    seen_once = np.bincount(ids)[ids] == 1
    random = np.random.default_rng(0)
    with path.open("w") as file:
        for start in range(0, size, 10_000):
            drawn = random.integers(len(running), size=(min(10_000, size - start), TITLE_WORDS + TEXT_WORDS))
            words, rare = running[drawn], seen_once[drawn]
            ranks = random.zipf(2.0, rare.sum())
            words[rare] = [
                word if rank == 1 else f"{word.rstrip('.,;')}{rank}"
                for word, rank in zip(words[rare], ranks, strict=True)
            ]
            for row in words:
                record = {"title": " ".join(row[:TITLE_WORDS]), "text": " ".join(row[TITLE_WORDS:])}
                file.write(json.dumps(record) + "\n")


def time_build(config: RetrieverConfig) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    build_index(config)
    return {
        "build_s": time.perf_counter() - wall,
        "build_cpu_s": time.process_time() - cpu,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def time_queries(config: RetrieverConfig, queries: list[str]) -> dict[str, float]:
    """Rates over at least three seconds, after one pass that brings the index into memory."""
    with closing(open_retriever(config)) as retriever:
        retriever.search(queries, TOP_K)
        wall, cpu, done = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - wall < 3:
            for start in range(0, len(queries), QUERIES_PER_CALL):
                retriever.search(queries[start : start + QUERIES_PER_CALL], TOP_K)
            done += len(queries)
        return {
            "queries_per_s": done / (time.perf_counter() - wall),
            "queries_per_cpu_s": done / (time.process_time() - cpu),
        }


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that one stage's peak memory is not counted towards the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def scale(settings: RetrieverConfig, sizes: list[int], queries: list[str]) -> None:
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SRR1_CACHE"] = folder
            in_new_process(write_corpus, settings.corpus, corpus := Path(folder, "corpus.jsonl"), size)
            config = replace(settings, corpus=str(corpus))
            figures = {"passages": size} | in_new_process(time_build, config)
            figures["disk_mib"] = (
                sum(file.stat().st_size for file in Path(folder).glob("indexes/*/*")) / 2**20
            )
            figures |= in_new_process(time_queries, config, queries) | {"load_average": os.getloadavg()[0]}
            print(json.dumps({name: round(value, 2) for name, value in figures.items()}), flush=True)


def recall(config: RetrieverConfig, targets: list[Target]) -> dict[str, float]:
    """The share of the queries with a right passage in the top 5, and the rate of that one pass."""
    queries, results = [query for query, _ in targets], []
    with closing(open_retriever(config)) as retriever:
        retriever.search(["a first query, which loads what is needed"], TOP_K)
        started = time.perf_counter()
        for start in range(0, len(queries), QUERIES_PER_CALL):
            results += retriever.search(queries[start : start + QUERIES_PER_CALL], TOP_K)
        rate = len(queries) / (time.perf_counter() - started)
    found = sum(any(map(is_right, own)) for (_, is_right), own in zip(targets, results, strict=True))
    share = round(found / len(queries), 4)
    return {"queries": len(queries), "found": found, "recall": share, "queries_per_s": round(rate, 1)}


def is_cut_from_support(hop: Hop, passage: Passage) -> bool:
    assert hop.support
    return passage.title == hop.support.title and " ".join(passage.text.split()) in " ".join(
        hop.support.text.split()
    )


def holds_answer(answers: tuple[str, ...], passage: Passage) -> bool:
    return contains_answer(passage.text, answers)


def read_targets(source: str) -> list[Target]:
    """Each sub-question with its gold paragraph or, where there are none, each question with its answers."""
    questions = data.read_questions(source)
    hops = [hop for question in questions for hop in question.hops if hop.support]
    return [(hop.question, partial(is_cut_from_support, hop)) for hop in hops] or [
        (question.text, partial(holds_answer, question.answers)) for question in questions
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["scale", "recall"])
    parser.add_argument("--questions", required=True)
    parser.add_argument("--corpus", required=True, help="comma-separated; `scale` takes its word frequencies")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="for `scale`")
    parser.add_argument("--limit", type=int, help="take only the first queries")
    for name in ("backend", "url", "encoder", "reranker"):
        parser.add_argument(f"--{name}", default=getattr(RetrieverConfig, name))
    options = parser.parse_args()
    settings = {name: getattr(options, name) for name in ("backend", "corpus", "url", "encoder", "reranker")}
    config, targets = (
        RetrieverConfig(**settings, cache_size=0),
        read_targets(options.questions)[: options.limit],
    )
    if options.measure == "scale":
        scale(config, options.sizes, list(dict.fromkeys(query for query, _ in targets)))
    else:
        print(json.dumps(recall(config, targets)))


if __name__ == "__main__":
    main()
