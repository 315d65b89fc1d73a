"""An episode's scores as they are saved, and the reward that suits any method."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from srr1_jax.agents.answers import exact_match, f1_score
from srr1_jax.agents.environment import Method
from srr1_jax.agents.terms import Parts, Term, malformed, summed
from srr1_jax.config import Config, RewardConfig
from srr1_jax.episode import Episode, Record
from srr1_jax.errors import UserError

TOLERANCE = 1e-6  # between a reward and the sum of its terms


@dataclass(frozen=True)
class GroupReward:
    """A reward that sees all the episodes of a question together, and gives a result for each."""

    function: Callable[[Sequence[Episode], Config], object]

    def __call__(self, episodes: Sequence[Episode], config: Config) -> object:
        return self.function(episodes, config)


group_reward = GroupReward  # to use as a decorator


def scores_of(result: object, episode: Episode, method: Method) -> Record:
    """The reward, EM, F1, prediction, parts and terms of an episode for which a reward returned `result`."""
    parts, terms = _parts_and_terms(result)
    if not math.isfinite(parts.get("reward", math.nan)):
        raise UserError(f"the reward for question {episode.question.id} is not a finite number: {parts}")
    reward = parts.pop("reward")
    rest = reward - sum(amount for _, amount in terms)
    if not math.isfinite(rest):
        raise UserError(f"a term of the reward for question {episode.question.id} is not finite: {terms}")
    # A reward may change the total of a built-in one, and pass on the rest of its mapping.
    if terms and abs(rest) > TOLERANCE:
        terms.append(("The rest, for which the reward gives no term", rest))
    prediction, answers = method.predict(episode), episode.question.answers
    accuracy = {"em": exact_match(prediction, answers), "f1": f1_score(prediction, answers)}
    return {"reward": reward, **accuracy, "prediction": prediction, "parts": parts, "terms": terms}


def format_and_f1(method: Method, episode: Episode, config: Config) -> Parts:
    """The reward for computed answers, which no passage contains. The method's own judges the format."""
    is_plain = not (isinstance(method.reward, GroupReward) or inspect.iscoroutinefunction(method.reward))
    own, terms = _parts_and_terms(method.reward(episode, config) if method.reward and is_plain else {})
    formed = own.get("format", int(not episode.truncated))
    f1 = f1_score(method.predict(episode), episode.question.answers)
    if not formed and terms and not any(amount for _, amount in terms):  # they say what is wrong
        return {**own, "format": formed, **summed(terms)}
    return {**own, "format": formed, **f1_formula(episode, formed, f1, config.reward)}


def f1_formula(episode: Episode, formed: float, f1: float, weights: RewardConfig) -> Parts:
    """r = F (base + F1)."""
    if not formed:
        return malformed(episode)
    return summed([("The format is right", formed * weights.base), ("F1 of the answer", formed * f1)])


def _parts_and_terms(result: object) -> tuple[dict[str, float], list[Term]]:
    parts: Record = dict(result) if isinstance(result, Mapping) else {"reward": result}
    # A number under this name is a part like any other.
    terms = parts.pop("terms") if isinstance(parts.get("terms"), list | tuple) else ()
    try:
        return (
            {str(name): float(value) for name, value in parts.items()},
            [(str(reason), float(amount)) for reason, amount in terms],
        )
    except TypeError, ValueError:
        raise UserError(
            "a reward must be a number or a mapping of names to numbers, with any `terms` as a list of "
            f"(reason, amount) pairs, not {result!r}"
        ) from None
