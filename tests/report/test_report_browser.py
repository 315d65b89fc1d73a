"""The page's episodes and tables, in headless Chromium."""

from dataclasses import replace

import pytest
from report_cases import (
    ANSWER,
    MALFORMED,
    MISSED,
    REFINE,
    RIGHT,
    group,
    play,
    query,
    record,
    rl,
    scored,
    texts,
    write_evaluation,
    write_run,
)

from srr1_jax.agents import METHODS
from srr1_jax.agents.documents import numbered
from srr1_jax.agents.no_rag import ANSWER_TOKENS
from srr1_jax.episode import Question
from srr1_jax.training.metrics import episode_means

MARKUP = "</script><!--<script><img src=x onerror=alert(1)>\"'&amp;{{ 7 * 7 }}"
OFF_THE_EDGE = """cells => cells.filter(cell => {
    const [box, frame] = [cell, cell.closest(".card")].map(each => each.getBoundingClientRect());
    return box.right > Math.min(frame.right, innerWidth) || cell.scrollWidth > cell.clientWidth + 1;
}).map(cell => cell.textContent)"""


def test_episodes_filter_page_and_explain_themselves(show, tmp_path):
    page = show(write_run(tmp_path, [[record(RIGHT)] * 26, [record(MISSED), record(MALFORMED)]]))
    assert page.text_content("#count") == "1–25 of 28"
    assert texts(page, "#episode del") == ["Orvel Found for Tarn River."]
    assert texts(page, ".reward .number") == ["+0.10", "+0.20", "+0.20", "+0.30", "+1.00", "1.80", "+0.50"]
    page.click("#next")
    assert texts(page, ".item b") == ["1.80", "0.10", "0.00"]
    page.click(".item:last-child")
    assert texts(page, "#episode del") == [] and "Found for hills." in page.text_content("#episode")

    page.select_option("#filter-step", "2")
    page.select_option("#filter-order", "Lowest reward")
    assert texts(page, ".item b") == ["0.00", "0.10"]
    page.select_option("#filter-outcome", "missed")
    page.click(".item:last-child")
    assert "the last search found no gold answer" in page.text_content(".reward")
    page.fill("#filter-text", "LISBON")
    assert page.text_content("#count") == "1–1 of 1"
    page.fill("#filter-text", "Porto")
    assert page.text_content("#episode") == "No episode matches these filters."


def test_each_outcome_filter_agrees_with_its_curve(show, tmp_path):
    found_but_malformed, lost = (
        [query("Tarn River"), "<answer>x</answer>"],
        [RIGHT[0], REFINE.replace("Tarn", "big"), ANSWER],
    )
    lines = [record(turns) for turns in (RIGHT, MISSED, MALFORMED, MALFORMED, found_but_malformed, lost)]
    means = episode_means(lines)
    page = show(write_run(tmp_path, [lines], [{"phase": "rl", "step": 1} | means]))
    for outcome, metric in {
        "malformed": "format",
        "missed": "retrieved",
        "unrefined": "refined",
        "wrong": "em",
    }.items():
        page.select_option("#filter-outcome", outcome)
        curve = float(page.text_content(f"#rl-{metric} .legend b").removesuffix("%")) / 100
        assert page.locator(".item").count() == round((1 - curve) * len(lines)) > 0


def test_a_wrong_format_is_explained_and_can_be_read_raw(show, tmp_path):
    turns = ["<think> Hm.\n\n</think>\n<query>hills</query>", REFINE, "<answer> Lisbon </answer>"]
    unexplained = record(MALFORMED) | {"terms": []}
    page = show(write_run(tmp_path, [[record(turns), unexplained, record(RIGHT)]]))
    assert texts(page, ".fault") == ["F = 0: the answer has no \\boxed{}, so nothing else counts"]
    assert "<answer>" not in page.inner_text("#episode")
    page.click("#show-raw")
    assert page.locator(".raw.policy span").all_inner_texts() == turns
    assert "episodes/step-000001.jsonl, line 1" in page.inner_text("#episode")
    page.click(".item:nth-child(2)")
    assert texts(page, ".fault") == ["F = 0: the reward's terms do not say what is wrong"]
    page.click(".item:nth-child(3)")
    assert texts(page, ".fault") == [] and texts(page, ".raw.policy span") == RIGHT


def test_documents_that_left_the_context_say_so_for_any_agent(show, tmp_path):
    def keep_the_first(env):
        kept = []
        for words in ("first", "second", "third"):
            kept.append(env.show((yield from env.search(words)), numbered).ids)
            yield from env.generate(
                env.chat(env.question) + kept[0] + kept[-1] * (len(kept) > 1), "</answer>"
            )
        env.show((yield from env.search("fourth")), numbered)

    rounds = record([f"{word:<{ANSWER_TOKENS}}" for word in ("one", "two", "three")], "iter_retgen")
    own = (
        record(RIGHT)
        | play([ANSWER] * 3, "mine.py:METHOD", agent=replace(METHODS["rag"], run=keep_the_first)).to_record()
    )
    released = [{k: v for k, v in line.items() if k not in ("terms", "dropped")} for line in (rounds, own)]
    page = show(write_run(tmp_path, [[rounds, own, *released]]))
    unknown = [", not recorded if they stayed"] * 3
    earlier_rounds = [", dropped", ", dropped", ""]
    expected = [
        earlier_rounds,
        ["", ", dropped", "", ", never read"],
        earlier_rounds,
        [*unknown, ", never read"],
    ]
    for item, fates in zip(page.locator(".item").all(), expected, strict=True):
        item.click()
        assert texts(page, ".documents > small") == [f"documents{fate}" for fate in fates]
        assert page.locator("#episode del").count() == fates.count(", dropped")


@pytest.mark.parametrize("phone", [False, True])
def test_a_sampled_group_is_shown_whole_and_side_by_side(show, tmp_path, phone):
    three = record(RIGHT), record(MISSED), record(MALFORMED)
    steps = [[line for name in "abcd" for line in group(*three, question=name)]] * 5
    page = show(write_run(tmp_path, steps), episodes=10, phone=phone)
    page.select_option("#filter-outcome", "malformed")  # which the group does not heed
    page.click("#show-group")
    assert [text.split(" · ")[0] for text in texts(page, ".group h4")] == [
        "#1: reward 1.80",
        "#2: reward 0.10",
        "#3: reward 0.00",
    ]
    boxes = [column.bounding_box() for column in page.locator(".group > *").all()]
    assert len({box["y"] for box in boxes}) == 1 and boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_back_leaves_the_filters_and_the_list_in_agreement(show, tmp_path):
    def shown():
        controls = [page.input_value(f"#filter-{name}") for name in ("text", "step", "outcome")]
        return controls, texts(page, ".item b")

    page = show(write_run(tmp_path, [[record(RIGHT)], [record(MISSED), record(MALFORMED)]], rl(0, 1)))
    page.select_option("#filter-step", "2")
    page.select_option("#filter-outcome", "malformed")
    page.locator("#filter-text").press_sequentially("for hills")
    page.fill("#smoothing", "0.5")
    page.goto("about:blank")
    page.go_back()
    assert shown() == (["for hills", "2", "malformed"], ["0.00"])
    assert page.locator("#rl-reward .raw").count() == (page.input_value("#smoothing") != "0")
    page.click("nav a[href='#results']")
    assert shown() == (["for hills", "2", "malformed"], ["0.00"])
    page.go_back()
    for expected in (
        (["", "2", "malformed"], ["0.00"]),
        (["", "2", ""], ["0.10", "0.00"]),
        (["", "", ""], ["1.80", "0.10", "0.00"]),
    ):
        page.go_back()
        assert shown() == expected


def test_a_link_opens_its_episode_even_in_a_later_page(show, tmp_path):
    lines = [record(RIGHT) | {"id": f"q{number}"} for number in range(40)]
    page = show(write_run(tmp_path, [lines], rl(1)))
    page.click("#next")
    page.focus(".item:nth-child(2)")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.locator(".item:focus").get_attribute("aria-current") == "true"
    link = page.get_attribute("#link", "href")
    assert page.url.endswith(link)

    write_evaluation(tmp_path / "eval", scored(1, 2))  # these come first in the list
    later = show(tmp_path, fragment=link + "&outcome=none-such", phone=True)
    assert "id q27" in later.inner_text("#episode") and later.text_content("#count") == "26–42 of 42"
    assert -1 < later.locator("#episode").bounding_box()["y"] < 844
    smaller = show(tmp_path, fragment=link, episodes=3)
    assert smaller.text_content("#episode") == "The linked episode is not in this page."


def test_no_figure_is_off_the_edge_at_any_width(show, tmp_path):
    lines = [line | {"metrics": {"judged_by_a_model": 0.5}} for line in scored(1, 3)]
    samples = [each for line in lines for each in group(*[line] * 8, question=line["id"])]
    folders = [
        write_run(tmp_path / f"a_rather_long_name_for_run_{seed}", settings={"seed": seed})
        for seed in range(3)
    ]
    for folder in folders:
        write_evaluation(folder / "eval", samples)
    page = show(*folders, phone=True)
    page.click("summary")
    for width in (390, 800, 1280, 390):
        page.set_viewport_size({"width": width, "height": 844})
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        assert page.eval_on_selector_all("td", OFF_THE_EDGE) == []
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    heading = "cell => getComputedStyle(cell, '::before').content"
    assert page.locator("#scores td", has_text="33.3").first.evaluate(heading) == '"EM"'


def test_markup_in_any_text_is_shown_as_text(show, tmp_path):
    line = record([query(MARKUP), f"{MARKUP}</answer>"], question=Question(MARKUP, MARKUP, (MARKUP,)))
    line |= {"method": MARKUP, "prediction": "\ud800" + MARKUP, "terms": [[MARKUP, 0]]}
    by_parts = line | {"terms": [], "parts": {MARKUP: float("nan")}}
    run = write_run(tmp_path / "<img src=x>", [[by_parts]], rl(1), {"model.path": MARKUP})
    write_evaluation(run / "eval", [line], dataset=MARKUP, weights=MARKUP)
    page = show(run)
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert page.title().startswith("<img src=x>") and texts(page, "#rl-reward span") == ["<img src=x>"]
    places = (
        "#episode h3",
        ".query",
        ".documents",
        ".loose",
        ".reward",
        ".run",
        "#scores",
        ".bars",
        "details",
    )
    assert [place for place in places if MARKUP not in texts(page, place)[0]] == []
    page.click("#show-raw")
    assert f"<query>{MARKUP}</query>" in page.text_content(".raw") and page.locator("img").count() == 0
    page.click(".item:last-child")
    assert f"{MARKUP} = nan" in page.text_content(".reward") and page.locator("img").count() == 0
