"""Run folders to report on. Their episodes come from the real agents and rewards, with a scripted policy."""

import dataclasses
import json
import re

import numpy as np
from tiny import recorder

from srr1_jax.agents import METHODS, Environment, Search
from srr1_jax.config import load_config
from srr1_jax.episode import Episode, Passage, Question, Turn
from srr1_jax.evaluation.measures import scores_by_method
from srr1_jax.evaluation.statistics import summarise
from srr1_jax.system.storage import locate, write_json, write_lines

QUESTION = Question("q", "Which river flows through Orvel?", ("Tarn River",))
REFINE = "\n<documents_refine>On the Tarn River.</documents_refine>"
ANSWER = "<think>So.</think><answer>\\boxed{Tarn River}</answer>"


def query(words):
    return f"<think>Hm.</think><query>{words}</query>"


RIGHT = [query("Tarn River"), REFINE, ANSWER]
MISSED = [query("hills"), REFINE, ANSWER]
MALFORMED = [query("hills"), "<answer>Lisbon</answer>"]


class Bytes:
    """A tokenizer whose ids are bytes, so that a context can be read."""

    end_ids = ()
    to_bytes = bytes
    quote = str

    def encode(self, text):
        return list(text.encode())

    def chat(self, system, user, think):
        return self.encode(user)


def play(turns, method="srr1", question=QUESTION, config=None, agent=None):
    """The episode in which the policy writes `turns`, and each search finds a passage that echoes it."""
    config, episode, turns, reply = config or load_config(), Episode(question, method), list(turns), None
    steps = Environment(episode, "", Bytes(), config.agent).play(agent or METHODS[method])
    try:
        while request := steps.send(reply):
            if isinstance(request, Search):
                reply = [Passage("Orvel", f"Found for {request.query}.")]
            else:
                sampled = np.array(Bytes().encode(turns.pop(0)))
                reply = Turn(np.array(request.context), sampled, np.zeros(len(sampled)))
    except StopIteration:
        return episode


def record(turns, method="srr1", question=QUESTION, config=None):
    return recorder(config or load_config(), 1.0)(play(turns, method, question, config))


def group(*lines, question="q"):
    return [line | {"id": question, "sample": sample} for sample, line in enumerate(lines)]


def scored(right, of):
    """An evaluation's episodes, in which the first `right` questions are answered."""
    good, bad = record(RIGHT), record(MALFORMED)
    return [(good if number < right else bad) | {"id": str(number)} for number in range(of)]


def rl(*rewards):
    return [{"phase": "rl", "step": step, "reward": r, "kl": 0.0} for step, r in enumerate(rewards, 1)]


def write_run(folder, steps=(), metrics=(), settings=None):
    """`steps` has each RL step's episodes."""
    folder = locate(folder)
    write_json(folder / "config.json", dataclasses.asdict(load_config(None, settings or {})))
    write_lines(folder / "metrics.jsonl", metrics)
    for step, lines in enumerate(steps, 1):
        file = folder / "episodes" / f"step-{step:06}.jsonl"
        write_lines(file, (line | {"step": step, "advantage": 0.5} for line in lines))
    return folder


def write_evaluation(folder, lines, dataset="orvel/dev", source="orvel/dev.jsonl", before=None, **sources):
    """`before` has the episodes of the same evaluation before RL."""
    folder, config, lines = locate(folder), load_config(), [line | {"dataset": dataset} for line in lines]
    if before:
        write_evaluation(folder / "before-0", before, dataset, source)
        sources |= {"before": "before-0", "phase": "rl", "step": 30}
    rows = [
        {"method": method} | row
        for method, scores in scores_by_method(lines).items()
        for row in summarise(scores)
    ]
    settings = {"reward": dataclasses.asdict(config.reward), "limits": dataclasses.asdict(config.agent)}
    sources = {"weights": "model", "corpus": source, "data": {dataset: source}} | sources
    write_json(folder / "results.json", {"rows": rows, "settings": settings, "sources": sources})
    write_lines(folder / "episodes.jsonl", lines)
    return folder


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def page_data(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text(encoding="utf-8"))[1])
