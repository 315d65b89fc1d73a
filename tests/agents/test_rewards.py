import json
import re
import string
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import scorer

from srr1_jax import cli
from srr1_jax.agents import METHODS
from srr1_jax.agents.answers import contains_answer, exact_match, f1_score, last_box
from srr1_jax.agents.scores import scores_of
from srr1_jax.agents.tags import Element, Malformed, parse_elements
from srr1_jax.config import load_config
from srr1_jax.data import read_questions
from srr1_jax.episode import Episode, Question, Segment
from srr1_jax.errors import UserError

FILES = [Path(__file__).with_name(name) for name in ("rewards.jsonl", "rewards_open.jsonl")]


def cases_in(file):
    return {case["id"]: case for case in map(json.loads, file.read_text(encoding="utf-8").splitlines())}


CASES = cases_in(FILES[0]) | cases_in(FILES[1])


def score(case, **overrides):
    return scorer(load_config(None, overrides))(Episode.from_record(case))


@pytest.mark.parametrize("file", FILES)
def test_score_gives_every_case_its_reward(capsys, file):
    cases = cases_in(file)
    assert cli.main(["score", str(file)]) == 0
    printed = dict(zip(cases, map(json.loads, capsys.readouterr().out.splitlines()), strict=True))
    assert printed == {name: pytest.approx(case["expected"], abs=1e-6) for name, case in cases.items()}


@pytest.mark.parametrize(
    ("segment", "text", "fault"),
    [
        (0, "<think>3 < 4 <b></think><think></think><query>x</query>", ""),
        (0, "<query>x</query>", "<query> comes after the question, in place of <think>"),
        (0, "Well,\n<think>t</think><query>x</query>", "“Well,” stands outside the tags"),
        (0, "<think>t</think><query> </query>", "a query is empty"),
        (0, "<think><query>x</query></think>", "<think> is still open at <query>"),
        (0, "<think>t</query><query>x</think>", "<think> is still open at </query>"),
        (0, "</think><query>x</query>", "</think> closes nothing"),
        (2, "<think>t</think><documents_refine>x</documents_refine>", "<think> comes after the results"),
        (
            2,
            "<documents_refine>x</documents_refine>" * 2,
            "<documents_refine> comes after <documents_refine>",
        ),
        (3, "<answer>\\boxed{x}</answer>\n", ""),
        (3, "<answer>\\boxed{x}", "<answer> is never closed"),
        (3, "<think>t</think>", "the end comes after <think>, in place of <think> or <query> or <answer>"),
        (3, "<answer>\\boxed{x</answer>", "the answer has no \\boxed{}"),
        (3, "<answer>\\boxed{x}</answer>" * 2, "<answer> comes after <answer>, in place of the end"),
        (3, "<answer>\\boxed{x}</answer><think>t</think>", "<think> comes after <answer>"),
    ],
)
def test_a_wrong_format_earns_nothing_and_is_explained(segment, text, fault):
    segments = list(CASES["all-right"]["segments"])
    segments[segment] = {"source": "policy", "text": text}
    for function in ("", "f1"):
        scores = score(CASES["all-right"] | {"segments": segments}, **{"reward.function": function})
        assert (scores["reward"] == 0) == bool(fault) == scores["terms"][0][0].startswith(f"F = 0: {fault}")


@pytest.mark.parametrize(
    ("text", "box"),
    [
        (r"\boxed{\text{Paris}}", "Paris"),
        (r"\boxed{a{b}c}", "a{b}c"),
        (r"} \boxed{first} \boxed{last} \boxed{open", "last"),
        (r"\boxed{\text{a} and \text{b{c}}}", "a and b{c}"),
        ("boxed{x}", None),
        (r"\boxed {\textbf{\mathrm{New~York}}}", "New York"),
        (r"\boxed{\bf Tarn\;\emph{River}}", "Tarn River"),
        (r"\boxed{1\,000\,\text{km}}", r"1\,000 km"),
        (r"\boxed{\frac{1}{2}}", r"\frac{1}{2}"),
    ],
)
def test_last_box(text, box):
    assert last_box(text) == box


@pytest.mark.parametrize(
    ("text", "gold", "found"),
    [
        ("north", "no", False),
        ("music", "US", False),
        ("1945", "19", False),
        ("in the U.S. army", "US", True),
        ("Norway’s coast", "Norway", True),
        ("the end", "The", False),
        ("", "?", False),
        ("the band !!! toured", "!!!", True),
        ("It rains in spring. In May too.", "IN", False),
        ("It rains in spring.", "in", False),
        ("Gary, IN, is a city", "IN", True),
        ("They told us.", "the US", False),
        ("It was a man who left.", "The Who", False),
        ("Then the Who toured.", "The Who", True),
        ("A ferry leaves. A bus is a help.", "A", False),
        ("It leaves from pier A at noon.", "A", True),
        ("Norway's coast", "S", False),
        ("他在NBA打球", "NBA", True),
        ("他用SMART手机", "ART", False),
        ("那是2019年", "19年", False),
        ("那是２０１９年", "2019", True),
        ("首都は東京タワーの近くです", "東京タワー", True),
        ("수도는 서울이다", "서울", True),
        ("เมืองหลวงคือกรุงเทพมหานคร", "กรุงเทพ", True),
        ("เขาอยู่ที่นี่", "ที", False),  # the same letters under another tone mark
        ("in Bogota\u0301 today", "Bogot\u00e1", True),
        ("in Bogot\u00e1 today", "Bogota\u0301", True),
        ("भारती", "भारत", False),
    ],
)
def test_containment_is_by_whole_words(text, gold, found):
    assert contains_answer(text, [gold]) == found


def test_metrics():
    assert f1_score("yes it is", ["yes"]) == 0
    assert f1_score("b b c", ["x", "b c c d"]) == pytest.approx(2 * 2 / 7)
    assert (exact_match("The  Tarn!", ["x", "tarn"]), exact_match("", ["the"])) == (1, 0)


@pytest.mark.parametrize(
    ("prediction", "gold", "em", "f1"),
    [
        ("白鹭", "白鹭江", 0, 0.8),
        ("《三体》。", "三体", 1, 1),
        ("서울특별시", "서울", 0, 4 / 7),
        ("กรุงเทพ", "กรุงเทพมหานคร", 0, 12 / 18),
        ("Apple公司", "Apple 公司", 1, 1),
        ("Boni", "(Boni 渤泥)", 0, 2 / 3),  # a gold of MuSiQue's, with its official score
        ("不是", "是", 0, 0),
        ("a\u0300 Bogota\u0301", "\u00e0 Bogot\u00e1", 1, 1),
        ("the", "A", 0, 0),
        ("the the.", "The The", 1, 1),
        ("$", "$", 1, 1),
        ("", "$", 0, 0),
    ],
)
def test_golds_that_the_official_words_cannot_express(prediction, gold, em, f1):
    assert (exact_match(prediction, [gold]), f1_score(prediction, [gold])) == (em, pytest.approx(f1))


def test_em_and_f1_are_the_official_ones_on_the_benchmarks(reference_files):
    def words(text):
        kept = "".join(letter for letter in text.lower() if letter not in string.punctuation)
        return "".join(" " if run in ("a", "an", "the") else run for run in re.split(r"(\w+)", kept)).split()

    def official_f1(prediction, gold):
        ours, theirs = words(prediction), words(gold)
        same = sum(min(ours.count(word), theirs.count(word)) for word in set(ours))
        closed = ours != theirs and any([word] in (ours, theirs) for word in ("yes", "no", "noanswer"))
        return 0 if closed or not same else 2 / (len(ours) / same + len(theirs) / same)

    files = ["musique/dev.jsonl", "musique/train.jsonl", "musique/train_more.json", "hotpotqa/dev.json"]
    files += ["hotpotqa/more.jsonl.gz", "2wiki/dev.json", "bamboogle/test.jsonl"]
    sets = [q.answers for file in files for q in read_questions(str(reference_files / "data" / file))]
    for golds, others in zip(sets, sets[1:] + sets[:1], strict=True):
        gold = golds[0]
        folded = unicodedata.normalize("NFD", gold).encode("ascii", "ignore").decode()
        forms = (f"The {gold}.", f"“{gold}”", f"{gold} (東京)", f"yes, {gold}", gold.upper(), folded)
        for prediction in (*golds, *forms, gold.split()[0], gold.split()[-1], others[0], "no"):
            if words(prediction):
                em = any(words(prediction) == words(each) for each in golds)
                f1 = max(official_f1(prediction, each) for each in golds)
                assert exact_match(prediction, golds) == em, (prediction, golds)
                assert abs(f1_score(prediction, golds) - f1) < 1e-9, (prediction, golds)


def answered(method, question, golds, answer, found="There is no doubt: yes. Yes, NO."):
    search, box = "query" if method.startswith("srr1") else "search", f"\\boxed{{{answer}}}"
    notes = f"<documents_refine>{found}</documents_refine>" * method.startswith("srr1")
    segments = [
        {"source": "policy", "text": f"<think>t</think><{search}>x</{search}>"},
        {"source": "retriever", "passages": [{"text": found}]},
        {"source": "policy", "text": f"{notes}<answer>{answer if method == 'search_r1' else box}</answer>"},
    ]
    return {"id": "", "method": method, "question": question, "answers": golds, "segments": segments}


@pytest.mark.parametrize("function", ["", "f1"])
@pytest.mark.parametrize("method", ["srr1", "srr1_keep", "search_r1", "research"])
@pytest.mark.parametrize(("gold", "wrong"), [("no", "yes"), ("Yes", "no"), ("是", "不是"), ("True", "False")])
def test_a_wrong_yes_earns_only_the_base_whatever_was_found(function, method, gold, wrong):
    right, wrong = (
        score(answered(method, "Is it?", [gold], answer, found), **{"reward.function": function})["reward"]
        for answer, found in ((gold, "Rivers."), (wrong, f"It says {gold}, {gold.upper()}."))
    )
    assert wrong <= 0.1 and right >= 1


@pytest.mark.parametrize(
    ("question", "golds"), [("In which country?", ["Norway", "NO", "no"]), ("Which band?", ["Yes"])]
)
def test_a_name_that_looks_like_yes_or_no_must_be_found(question, golds):
    def reward(answer, found):
        return score(answered("srr1", question, golds, answer, found))["reward"]

    assert reward(golds[0], "There is no doubt: yes.") == 0.1
    assert reward("Peru", f"It is {golds[0]}.") == pytest.approx(0.8)


def searched(found, refined, searches=3):
    """A well-formed episode whose answer has an F1 of 2/3."""
    step = [
        {"source": "policy", "text": "<think>t</think><query>x</query>"},
        {"source": "retriever", "passages": [{"text": "Tarn River" if found else "Hills"}]},
        {"source": "policy", "text": f"<documents_refine>{'Tarn River' * refined}</documents_refine>"},
    ]
    answer = {"source": "policy", "text": "<think>t</think><answer>\\boxed{Tarn}</answer>"}
    return CASES["all-right"] | {"segments": [*step * searches, answer]}


@pytest.mark.parametrize(
    ("retrieval_gate", "refine_gate", "rewards"),
    [  # (D, R) = (0, 0), (0, 1), (1, 0), (1, 1), and then no search. Three searches earn a count of 0.1333.
        (True, True, [0.1, 0.1, 0.4333, 1.4, 0.1]),
        (True, False, [0.1, 0.1, 1.1, 1.4, 0.1]),
        (False, True, [0.2333, 1.2, 0.4333, 1.4, 0.3]),
        (False, False, [0.9, 1.2, 1.1, 1.4, 0.9667]),
    ],
)
def test_each_gate_can_be_switched_off(retrieval_gate, refine_gate, rewards):
    gates = {"reward.retrieval_gate": retrieval_gate, "reward.refine_gate": refine_gate}
    cases = [searched(d, r) for d in (0, 1) for r in (0, 1)] + [searched(0, 0, searches=0), CASES["no-box"]]
    scores = [score(case, **gates) for case in cases]
    assert [round(each["reward"], 4) for each in scores] == [*rewards, 0]
    assert [each["parts"] for each in scores] == [score(case)["parts"] for case in cases]


def test_the_terms_are_the_papers():
    assert score(searched(1, 1))["terms"] == [
        ("F = 1: the format is right", 0.1),
        ("D = 1: the last search found a gold answer", 0.2),
        ("Count: 3 searches (in full up to 2, nothing at 5)", pytest.approx(0.2 * 2 / 3)),
        ("R = 1: its refinement holds a gold answer", 0.3),
        ("F1 of the boxed answer", 2 / 3),
    ]


@pytest.mark.parametrize(("searches", "share"), [(1, 1), (3, 2 / 3), (4, 1 / 3), (5, 0)])
def test_the_terms_are_added_in_the_order_of_0_1_0_so_that_its_runs_resume_exactly(searches, share):
    assert score(searched(1, 1, searches))["reward"] == 0.1 + (0.2 + 0.2 * share) + (0.3 + 2 / 3)
    assert score(searched(1, 0, searches))["reward"] == 0.1 + (0.2 + 0.2 * share)


@pytest.mark.parametrize(
    ("case", "settings", "reason"),
    [
        (CASES["yes-right"], {}, "D = 1: the yes/no answer is right, after a search"),
        (CASES["yes-wrong"], {}, "D = 0: the yes/no answer is wrong, so nothing else counts"),
        (searched(0, 0, searches=0), {}, "D = 0: no search was made, so nothing else counts"),
        (searched(0, 0), {"reward.retrieval_gate": False}, "D = 0: the last search found no gold answer"),
        (searched(1, 0), {}, "R = 0: its refinement holds no gold answer, so F1 does not count"),
        (searched(1, 0), {"reward.refine_gate": False}, "R = 0: its refinement holds no gold answer"),
        (CASES["cut-off"], {}, "F = 0: a limit cut the episode off, so nothing else counts"),
        (
            CASES["cut-off"] | {"limit": "agent.turn_tokens"},
            {"reward.function": "f1"},
            "F = 0: agent.turn_tokens cut the episode off, so nothing else counts",
        ),
    ],
)
def test_a_term_names_the_rule_that_applied(case, settings, reason):
    assert reason in dict(score(case, **settings)["terms"])


@pytest.mark.parametrize("settings", [{}, {"reward.function": "f1"}, {"reward.count": -0.4}])
def test_every_built_in_reward_gives_terms_that_sum_to_it(settings):
    config = load_config(None, settings)
    cases = [answered(name, "Which?", ["Tarn River"], "Tarn") for name in METHODS] + list(CASES.values())
    for each in map(scorer(config), map(Episode.from_record, cases)):
        reasons, amounts = zip(*each["terms"], strict=True)
        assert sum(amounts) == pytest.approx(each["reward"], abs=1e-12)
        assert not any("The rest" in reason for reason in reasons)


def scores_for(result):
    return scores_of(result, Episode.from_record(CASES["all-right"]), METHODS["srr1"])


@pytest.mark.parametrize(
    ("result", "parts", "terms"),
    [
        (2, {}, []),
        ({"reward": 2, "terms": [["a", 3], ("b", -1)], "long": True}, {"long": 1}, [("a", 3), ("b", -1)]),
        ({"reward": 2, "terms": 7}, {"terms": 7}, []),
    ],
)
def test_a_users_reward_may_give_terms(result, parts, terms):
    scores = scores_for(result)
    assert (scores["reward"], scores["parts"], scores["terms"]) == (2, parts, terms)


def test_a_reward_may_change_the_total_of_a_built_in_one():
    own = METHODS["srr1"].reward(Episode.from_record(CASES["all-right"]), load_config())
    scores = scores_for(own | {"reward": own["reward"] - 0.5})
    assert scores["reward"] == pytest.approx(1.3)
    assert scores["terms"] == [*own["terms"], ("The rest, for which the reward gives no term", -0.5)]


@pytest.mark.parametrize(
    ("terms", "message"),
    [([1], "pairs"), ([(1, "a")], "pairs"), ({"a": 1}, "pairs"), ([("a", float("nan"))], "not finite")],
)
def test_terms_of_the_wrong_kind_are_refused(terms, message):
    with pytest.raises(UserError, match=message):
        scores_for({"reward": 1, "terms": terms})


def test_the_f1_reward_pays_for_an_answer_that_no_passage_holds():
    rewards = [
        score(CASES[name], **{"reward.function": "f1"})["reward"] for name in ("whole-words-only", "no-box")
    ]
    assert rewards == [1.1, 0]


def test_pasting_documents_shows_in_the_refinement_ratio():
    ratio = score(CASES["all-right"])["parts"]["refinement_ratio"]
    assert ratio == len("On the Tarn River.") / len("Orvel\nOrvel lies on the Tarn River.")


def test_a_config_names_its_own_reward(tmp_path):
    (tmp_path / "own.py").write_text(
        "few = lambda episode, config: -episode.searches\nbad = lambda *_: float('nan')"
    )
    assert score(CASES["three-searches"], **{"reward.function": f"{tmp_path}/own.py:few"})["reward"] == -3
    with pytest.raises(UserError, match="not a finite number"):
        score(CASES["all-right"], **{"reward.function": f"{tmp_path}/own.py:bad"})


def test_score_imports_no_code_that_a_file_names(tmp_path, capsys):
    (tmp_path / "agent.py").write_text(f"open(r'{tmp_path}/ran', 'w')")
    (tmp_path / "e.jsonl").write_text(json.dumps(CASES["no-box"] | {"method": f"{tmp_path}/agent.py:M"}))
    assert cli.main(["score", str(tmp_path / "e.jsonl")]) == 1
    assert "line 1: unknown method" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.text("<>/x \n"), st.text(" \n")), min_size=1), st.data())
def test_the_parser_finds_the_elements_and_misses_no_lost_tag(elements, data):
    def parse(pieces):
        return parse_elements(
            Episode(Question("", ""), "", [Segment("policy", piece) for piece in pieces]), "ab"
        )

    pieces = [piece for tag, text, space in elements for piece in (f"<{tag}>{text}", f"</{tag}>{space}")]
    assert parse(pieces) == [Element(tag, text) for tag, text, _ in elements]
    del pieces[data.draw(st.integers(0, len(pieces) - 1))]
    with pytest.raises(Malformed):
        parse(pieces)
