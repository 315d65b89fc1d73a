"""ReSearch: think, search, answer in a box, with every result kept in the context. Its reward is F1."""

import re
from collections.abc import Sequence

from srr1_jax.agents.answers import f1_score, last_box
from srr1_jax.agents.documents import titled
from srr1_jax.agents.environment import Environment, Fact, Method, Steps
from srr1_jax.agents.search_r1 import searching_turns
from srr1_jax.agents.tags import last_tagged
from srr1_jax.agents.terms import Parts, malformed, summed
from srr1_jax.config import Config, RewardConfig
from srr1_jax.episode import Episode, Passage

PROMPT = r"""You answer questions step by step, with a Wikipedia search tool. Reason between <think> and
</think>. To look something up, write a query between <search> and </search>; the tool replies between
<result> and </result>. Finish between <answer> and </answer>, with the exact answer inside \boxed{}.
Write nothing outside these tags. The shape of a reply:
<think>what I need</think> <search>search words</search> <result>the tool's results</result>
<think>what follows</think> <answer>The answer is \boxed{short answer}</answer>"""
LETTERS = {"<search>": "s", "</search>": "S", "<result>": "r", "</result>": "R"}
SEARCHES_ANSWERED = re.compile("([^s]|s[^Sr]*S[^r]*r[^R]*R)*")  # each search closes, and a result follows
NOTICE = " <result>\nNo searches are left.\n</result>"


def render(passages: Sequence[Passage]) -> str:
    return " <result>\n" + "\n\n".join(titled(passage, "\n") for passage in passages) + "\n</result>"


def run(env: Environment) -> Steps:
    context = env.chat(env.question, system=env.prompt)
    while (reply := (yield from env.generate(context, "</search>", "</answer>"))).stop == "</search>":
        context = (
            context + reply.ids + (yield from env.serve(last_tagged(reply.text, "search"), render, NOTICE))
        )


def read_format(episode: Episode) -> tuple[str | None, str]:
    """The boxed answer if the checks of ReSearch's authors pass; else None, and which check fails."""
    text = "".join(s.text if s.source == "policy" else render([]) for s in episode.segments)
    order = "".join(LETTERS[tag] for tag in re.findall("|".join(LETTERS), text))
    answer = last_box(last_tagged(text, "answer"))
    checks = {
        "it was cut off": not episode.truncated,
        "<think> and </think> are missing or unpaired": text.count("<think>") == text.count("</think>") > 0,
        "there is not exactly one <answer> and </answer>": text.count("<answer>")
        == text.count("</answer>")
        == 1,
        "a <search> is not closed and followed by its result": SEARCHES_ANSWERED.fullmatch(order),
        "the answer has no \\boxed{}": answer is not None,
    }
    return next(((None, fault) for fault, holds in checks.items() if not holds), (answer, ""))


def reward(episode: Episode, config: Config) -> Parts:
    answer, _ = read_format(episode)
    formed, f1 = answer is not None, f1_score(answer or "", episode.question.answers)
    return {"format": formed, **formula(episode, formed, f1, config.reward)}


def formula(episode: Episode, formed: float, f1: float, weights: RewardConfig) -> Parts:
    """r = F F1, or F base where F1 is 0."""
    if not formed:
        return malformed(episode, read_format(episode)[1])
    return summed(
        [("F1 of the boxed answer", f1) if f1 else ("The format is right, but F1 is 0", weights.base)]
    )


def demonstrate(facts: Sequence[Fact], answer: str) -> list[str]:
    return searching_turns(facts, f"\\boxed{{{answer}}}")


METHOD = Method(run, PROMPT, reward=reward, demonstrate=demonstrate)
