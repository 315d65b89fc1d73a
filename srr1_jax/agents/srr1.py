"""OThink-SRR1: think, search, refine. A search's documents leave the context once they are refined."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from srr1_jax.agents.answers import (
    boxed_prediction,
    contains_answer,
    exact_match,
    f1_score,
    is_yes_or_no,
    last_box,
)
from srr1_jax.agents.documents import numbered, titled
from srr1_jax.agents.environment import Environment, Fact, Method, Steps, with_plans
from srr1_jax.agents.tags import Element, Malformed, last_tagged, parse_elements
from srr1_jax.agents.terms import Parts, Term, malformed, summed
from srr1_jax.config import Config, RewardConfig
from srr1_jax.episode import Episode, Passage

PROMPT = r"""You answer questions by working step by step with a Wikipedia search tool. Each step may rest
only on what you already know from the question and from earlier searches, and it ends either with a
search query or with the final answer. Search as often as the question needs, and no more.

Write only inside these tags, with no text between or around them:
- <think>…</think> holds your reasoning: what is known, what is missing, and what to do next. Begin with it.
- <query>…</query> holds one short search query. Stop there and wait for the results.
- The tool replies with <documents>…</documents>. Never write that tag yourself.
- <documents_refine>…</documents_refine> comes directly after the documents. Put in it, briefly, the facts
that bear on the question. The documents are then removed, and only your notes remain.
- <answer>…</answer> comes once, at the end. Put the final answer, in as few words as possible, in \boxed{}.

The shape of a reply:
<think>what I need first</think>
<query>search words</query>
<documents>the tool's results</documents>
<documents_refine>the facts that matter</documents_refine>
<think>what follows, and whether to search again</think>
<answer>The answer is \boxed{short answer}</answer>"""

TAGS = ("think", "query", "documents", "documents_refine", "answer")
# What may follow each element, where "" is the start and the end. A retriever and a notice are the host's.
FOLLOWERS = {
    "": ("think",),
    "think": ("think", "query", "answer"),
    "query": ("retriever", "notice"),
    "retriever": ("documents_refine",),
    "notice": ("documents_refine", "think", "query", "answer"),
    "documents_refine": ("think", "query", "answer"),
    "answer": ("",),
}
NOTICE = "\n<documents>\nNo searches are left. Answer with what you know.\n</documents>"
# Why D and why R is 0 or 1.
REASONS = (
    ("the last search found no gold answer", "the last search found a gold answer"),
    ("its refinement holds no gold answer", "its refinement holds a gold answer"),
)
YES_NO_REASONS = (
    ("the yes/no answer is wrong", "the yes/no answer is right, after a search"),
    ("the same as D", "the same as D"),
)


def render(passages: Sequence[Passage]) -> str:
    return f"\n<documents>\n{numbered(passages)}</documents>"


def run(env: Environment, drop_documents: bool = True) -> Steps:
    context = env.chat(env.question, system=env.prompt)
    unrefined = slice(0, 0)  # where the newest documents stand in the context
    while True:
        reply = yield from env.generate(context, "</query>", "</documents_refine>", "</answer>")
        context = context + reply.ids
        if reply.stop == "</query>":
            searches = env.episode.searches
            results = yield from env.serve(last_tagged(reply.text, "query"), render, NOTICE)
            if env.episode.searches > searches:
                unrefined = slice(len(context), len(context) + len(results))
            context += results
        elif reply.stop == "</documents_refine>":
            if drop_documents:
                del context[unrefined]
            unrefined = slice(0, 0)
        else:
            return


def read_format(episode: Episode) -> tuple[list[Element], str]:
    """The episode's elements if its format is right; else none, and what is wrong."""
    try:
        elements = parse_elements(episode, TAGS)
    except Malformed as fault:
        return [], str(fault)
    for before, after in pairwise(["", *(element.tag for element in elements), ""]):
        if after not in FOLLOWERS[before]:
            wanted = " or ".join(dict.fromkeys(map(_spoken, FOLLOWERS[before])))
            return [], f"{_spoken(after)} comes after {_spoken(before, 'the question')}, in place of {wanted}"
    if last_box(elements[-1].text) is None:
        return [], "the answer has no \\boxed{}"
    if not all(text.strip() for tag, text in elements if tag == "query"):
        return [], "a query is empty"
    return [] if episode.truncated else elements, ""


def _spoken(tag: str, nothing: str = "the end") -> str:
    return {"": nothing, "retriever": "the results", "notice": "the results"}.get(tag, f"<{tag}>")


def reward(episode: Episode, config: Config) -> Parts:
    """The paper's reward, with its F, D and R as `format`, `retrieved` and `refined`."""
    parts, f1 = measure(episode), f1_score(boxed_prediction(episode), episode.question.answers)
    return {**parts, **formula(episode, parts, f1, config.reward, config.agent.max_searches)}


def measure(episode: Episode) -> dict[str, float]:
    """F, D and R, and the other parts that are logged beside the reward."""
    answers, elements = episode.question.answers, read_format(episode)[0]
    searches = [[titled(p, "\n") for p in s.passages] for s in episode.segments if s.source == "retriever"]
    refinements = [after.text for element, after in pairwise(elements) if element.tag == "retriever"]
    retrieved = bool(searches) and any(contains_answer(passage, answers) for passage in searches[-1])
    refined = bool(refinements) and contains_answer(refinements[-1], answers)
    parts: dict[str, float] = {}
    if is_yes_or_no(episode.question):  # no passage states such an answer, so D and R follow the policy's
        parts["yes_no_right"] = right = exact_match(boxed_prediction(episode), answers)
        retrieved, refined = bool(searches and right), bool(refinements and right)
    parts |= {"format": bool(elements), "retrieved": retrieved, "refined": refined}
    shown = sum(len(passage) for passages in searches for passage in passages)
    if refinements and shown:  # pasting the documents earns R for free; this would show it
        parts["refinement_ratio"] = sum(map(len, refinements)) / shown
    return parts


def formula(
    episode: Episode, parts: Mapping[str, float], f1: float, weights: RewardConfig, max_searches: int
) -> Parts:
    """r = F (base + D retrieval + [D] (count + R refine + [R] F1)), where a gate [ ] that is off is 1."""
    if not parts["format"]:
        return malformed(episode, read_format(episode)[1])
    searches, retrieved, refined = episode.searches, int(parts["retrieved"]), int(parts["refined"])
    why_d, why_r = YES_NO_REASONS if "yes_no_right" in parts else REASONS
    if not searches:
        why_d = why_r = ("no search was made", "")
    d, r = f"D = {retrieved}: {why_d[retrieved]}", f"R = {refined}: {why_r[refined]}"

    base = [("F = 1: the format is right", weights.base)]
    if weights.retrieval_gate and not retrieved:
        return summed(base, [(f"{d}, so nothing else counts", 0.0)])
    search = [(d, retrieved * weights.retrieval), _count(searches, weights, max_searches)]
    if weights.refine_gate and not refined:
        return summed(base, search, [(f"{r}, so F1 does not count", 0.0)])
    return summed(base, search, [(r, refined * weights.refine), ("F1 of the boxed answer", f1)])


def _count(searches: int, weights: RewardConfig, most: int) -> Term:
    start = weights.count_start
    share = 1 if searches <= start else max(0, most - searches) / max(1, most - start)
    rule = f"in full up to {start}, nothing at {most}"
    return f"Count: {searches} search{'es' * (searches != 1)} ({rule})", weights.count * share


def demonstrate(facts: Sequence[Fact], answer: str) -> list[str]:
    first, *thoughts = with_plans([f"That gives {fact.answer}." for fact in facts])
    turns, thought = [], f"<think>{first}</think>"
    for fact, after in zip(facts, thoughts, strict=True):
        turns.append(f"{thought}\n<query>{fact.query}</query>")
        turns.append(f"\n<documents_refine>{fact.evidence}</documents_refine>")
        thought = f"\n<think>{after}</think>"
    return [*turns, f"{thought}\n<answer>\\boxed{{{answer}}}</answer>"]


METHOD = Method(run, PROMPT, reward=reward, demonstrate=demonstrate)
KEEP_DOCUMENTS = replace(
    METHOD,
    run=partial(run, drop_documents=False),
    prompt=PROMPT.replace(" The documents are then removed, and only your notes remain.", ""),
)
