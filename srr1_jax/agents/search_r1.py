"""Search-R1: think, search, answer, with every result kept in the context. Its reward is exact match."""

from collections.abc import Sequence

from srr1_jax.agents.answers import exact_match
from srr1_jax.agents.environment import Environment, Fact, Method, Steps, with_plans
from srr1_jax.agents.tags import last_tagged
from srr1_jax.agents.terms import Parts, malformed, summed
from srr1_jax.config import Config
from srr1_jax.episode import Episode, Passage

PROMPT = """Answer the question below. Whenever you learn something new, first reason between <think> and
</think>. If you lack a fact, write a query between <search> and </search>, and the best results will appear
between <information> and </information>. Search as often as you need. When you know enough, give the answer
alone between <answer> and </answer>, as in <answer> Lisbon </answer>. Question:"""
RETRY = (
    "That was not an action. To search, I put a query between <search> and </search>. "
    "To finish, I put the answer between <answer> and </answer>. Once more:"
)
NOTICE = "\n\n<information>No searches are left.</information>\n\n"


def render(passages: Sequence[Passage]) -> str:
    """The layout that Search-R1's checkpoints were trained on, whose corpus quotes its titles."""
    lines = "".join(f'Doc {rank}(Title: "{p.title}") {p.text}\n' for rank, p in enumerate(passages, 1))
    return f"\n\n<information>{lines.strip()}</information>\n\n"


def run(env: Environment) -> Steps:
    question = env.question.strip()
    mark = "" if question.endswith(("?", "\N{FULLWIDTH QUESTION MARK}")) else "?"
    context = env.chat(f"{env.prompt} {question}{mark}\n")
    for _ in range(env.limits.max_searches + 2):  # retries count too, or they might never end
        reply = yield from env.generate(context, "</search>", "</answer>")
        context = context + reply.ids
        if reply.stop == "</answer>" and "<answer>" in reply.text:
            return
        if reply.stop == "</search>" and "<search>" in reply.text:
            context += yield from env.serve(last_tagged(reply.text, "search"), render, NOTICE)
        else:
            context += env.notify(f"\n{env.limits.retry_text.strip() or RETRY}\n")
    env.cut_off("agent.max_searches")


def predict(episode: Episode) -> str:
    return next(filter(None, (last_tagged(text, "answer") for text in reversed(episode.policy_texts()))), "")


def reward(episode: Episode, config: Config) -> Parts:
    prediction = predict(episode)
    formed, em = bool(prediction), exact_match(prediction, episode.question.answers)
    return {"format": formed, **formula(episode, formed, em)}


def formula(episode: Episode, formed: float, em: float) -> Parts:
    """r = F EM, where F says that there is an answer."""
    if not formed:
        return malformed(episode, "no answer stands between <answer> and </answer>")
    return summed([("Exact match with a gold answer" if em else "No exact match", em)])


def searching_turns(facts: Sequence[Fact], answer: str) -> list[str]:
    thoughts = with_plans([fact.evidence for fact in facts])
    actions = [*(f"<search>{fact.query}</search>" for fact in facts), f"<answer>{answer}</answer>"]
    return [f"<think>{thought}</think>\n{action}" for thought, action in zip(thoughts, actions, strict=True)]


METHOD = Method(run, PROMPT, predict, reward, demonstrate=searching_turns)
