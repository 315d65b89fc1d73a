"""How many questions the corpus can answer, which is worth knowing before paying for a run."""

from collections.abc import Sequence
from itertools import chain

from srr1_jax.agents.answers import contains_answer, is_yes_or_no
from srr1_jax.agents.documents import fit_passages, titled
from srr1_jax.agents.srr1 import render
from srr1_jax.config import Config
from srr1_jax.episode import Passage, Question
from srr1_jax.model.tokenizer import Tokenizer
from srr1_jax.retrieval import Retriever

TRIED = 100  # questions
DEPTH = 20  # passages, in a search that is told the answer


def is_worth_checking(config: Config) -> bool:
    """A user's own retriever may charge for a search, and their own method may never make one."""
    return ":" not in config.retriever.backend + config.method and config.method != "no_rag"


def coverage(
    questions: Sequence[Question], retriever: Retriever, config: Config, tokenizer: Tokenizer
) -> str:
    """A line of three counts. The query is the question or, where it has a decomposition, the last step."""
    stated = [question for question in questions if not is_yes_or_no(question)]
    top_k, document_tokens, count = (
        config.retriever.top_k,
        config.agent.document_tokens,
        min(TRIED, len(stated)),
    )
    if not (tried := [stated[len(stated) * number // count] for number in range(count)]):
        return "not checked, since no passage states a yes or a no"
    queries = {question: question.hops[-1].question if question.hops else question.text for question in tried}
    hits = dict(zip(queries, retriever.search(list(queries.values()), top_k), strict=True))
    found = [question for question in queries if _holds(hits[question], question)]
    shown = [q for q in found if _holds(fit_passages(hits[q], render, document_tokens, tokenizer)[0], q)]

    missed = [question for question in queries if question not in found]
    alone = retriever.search([question.answers[0] for question in missed], DEPTH)
    both = retriever.search([f"{question.answers[0]} {queries[question]}" for question in missed], DEPTH)
    elsewhere = sum(_holds([*chain(*each)], q) for q, *each in zip(missed, alone, both, strict=True))
    return (
        f"of {len(queries)} questions, the corpus holds the answer to {len(found) + elsewhere}; "
        f"a search has it in its top {top_k} for {len(found)}, "
        f"and for {len(shown)} after the cut to {document_tokens} tokens"
    )


def _holds(passages: Sequence[Passage], question: Question) -> bool:
    return any(contains_answer(titled(passage, "\n"), question.answers) for passage in passages)
