import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from srr1_jax.episode import Turn
from srr1_jax.training.tree import branches_of, live_size, pack, row_sizes

IDS = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=40).map(lambda ids: np.array(ids, np.int32))


@st.composite
def turns(draw):
    context = draw(IDS)
    start, end = sorted(draw(st.integers(0, len(context))) for _ in range(2))
    return Turn(context, draw(IDS), None, ((start, end),) if start < end else ())


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(turns(), max_size=20), st.sampled_from([32, 128]), st.integers(1, 3), st.booleans())
def test_every_entry_is_scored_once_and_sees_exactly_its_context(turns, row_tokens, devices, blocked):
    turns += turns[:2] * 3  # identical episodes have more entries than tokens
    expected = [
        (
            [*t.context, *t.sampled[:n]],
            [i for a, b in t.documents for i in range(a, b - 1) if blocked],
            t.sampled[n],
        )
        for t in turns
        for n in range(len(t.sampled))
    ]
    found = {}
    for rows in pack(branches_of(turns, blocked), row_tokens, 80, devices, blocked):
        assert rows.tokens.shape in [(devices, size) for size in row_sizes(row_tokens, 80)]
        assert rows.sources.max() < live_size(rows) and rows.constant[:, live_size(rows) :].all()
        for tokens, positions, places, ends, constant, sources, targets, entries in zip(*rows, strict=True):
            assert (ends > places).all()
            for source, target, entry in np.stack([sources, targets, entries], 1)[entries >= 0]:
                seen = np.flatnonzero((places <= places[source]) & (places[source] < ends))
                seen = seen[np.argsort(places[seen])]
                assert positions[seen].tolist() == list(range(len(seen)))
                assert entry not in found
                found[entry] = tokens[seen].tolist(), np.flatnonzero(constant[seen]).tolist(), target
    assert found == dict(enumerate(expected))


def test_a_shared_prompt_is_laid_out_once():
    turns = [Turn(np.arange(100), np.array([200 + n, 1, 2]), None) for n in range(10)]
    assert [rows.tokens.shape for rows in pack(branches_of(turns), 256, 256, 1)] == [(1, 128)]


def test_cuts_fall_where_the_least_is_repeated():
    prompts = [np.full(60, question) for question in (1, 2)]
    turns = [Turn(prompt, np.arange(n, n + 21), None) for prompt in prompts for n in (10, 40, 70)]
    assert [rows.tokens.shape for rows in pack(branches_of(turns), 256, 256, 2)] == [(2, 128)]


def test_padding_takes_no_backward_pass_when_documents_are_blocked():
    turn = Turn(np.arange(150), np.array([1, 2]), None, ((20, 150),))
    (rows,) = pack(branches_of([turn], True), 256, 256, 2, block_documents=True)
    assert (rows.tokens.shape, live_size(rows)) == ((2, 160), 64)
