"""The page's curves and bars, in headless Chromium."""

import pytest
from report_cases import MALFORMED, RIGHT, record, rl, scored, texts, write_evaluation, write_run

# The runs that are uppermost anywhere in a box of the plot, which is 300 wide and 142 high.
ON_TOP = """(plot, [left, right, top, bottom]) => {
    plot.scrollIntoView();
    const runs = new Set();
    for (let x = left; x <= right; x += 0.5) for (let y = top; y <= bottom; y += 0.5) {
        const at = new DOMPoint(x, y).matrixTransform(plot.getScreenCTM());
        runs.add(document.elementFromPoint(at.x, at.y).closest("[class^=run-]")?.classList[0]);
    }
    return [...runs].filter(Boolean).sort();
}"""


def legend(page, chart="rl-reward"):
    return texts(page, f"#{chart} .legend :is(small, span, b)")


def test_runs_are_overlaid_to_one_scale_and_named(show, tmp_path):
    first = write_run(tmp_path / "a", metrics=rl(0, 0.5, 1))
    second = write_run(tmp_path / "b", metrics=rl(0.5))
    write_evaluation(first / "eval", [record(MALFORMED)])
    write_evaluation(second / "eval", [record(RIGHT[:2] + RIGHT)])
    page = show(first, second)
    low, middle, high, other = page.eval_on_selector_all(
        "#rl-reward circle", "dots => dots.map(dot => dot.cy.baseVal.value)"
    )
    assert low > high and middle == other == pytest.approx((low + high) / 2)
    assert legend(page) == ["latest", "a", "1", "b", "0.5"]
    page.hover("#rl-reward svg", position={"x": 200, "y": 50})
    assert legend(page) == ["step 2", "a", "0.5", "b", "none"]
    page.hover("h1")
    assert legend(page)[0] == "latest"
    page.fill("#smoothing", "0.5")
    assert page.locator("#rl-reward .raw").count() == 1
    assert texts(page, "#differences td")[:5] == [
        "b minus a",
        "srr1",
        "orvel/dev",
        "1",
        "+100.0 [-73.4, +100.0]",  # one question proves nothing
    ]
    widths = page.eval_on_selector_all("#bars-searches i", "bars => bars.map(bar => bar.style.width)")
    assert widths == ["50%", "100%"]


def test_equal_lines_and_equal_points_all_show(show, tmp_path):
    """The rewards differ at first, and then are all 0."""
    point = {"phase": "eval", "step": 0, "em": 0.0}
    page = show(*(write_run(tmp_path / str(n), metrics=[*rl(n / 3, *[0] * 39), point]) for n in range(4)))
    everyone = [f"run-{n}" for n in range(4)]
    assert page.eval_on_selector("#rl-reward svg", ON_TOP, [200, 230, 120, 120]) == everyone
    assert page.eval_on_selector("#eval-em svg", ON_TOP, [46, 54, 117, 123]) == everyone


@pytest.fixture
def lengths(tmp_path):
    values = (1244, 123456.75, 0.123456, 2.5e-7)
    return write_run(
        tmp_path / "a",
        metrics=[{"phase": "rl", "step": n, "sampled_tokens": v} for n, v in enumerate(values, 1)],
    )


def test_the_keyboard_reads_each_step_in_full(show, lengths):
    page = show(lengths)
    page.focus("#smoothing")
    read = []
    for key in ("Tab", "ArrowLeft", "Home", "ArrowLeft", "ArrowRight", "End"):
        page.keyboard.press(key)
        read.append(legend(page, "rl-sampled_tokens")[::2])
    first, last = ["step 1", "1,244"], ["step 4", "2.5e-7"]
    assert read == [last, ["step 3", "0.1235"], first, first, ["step 2", "123,456.8"], last]
    assert (
        page.get_by_role("slider", name="Response length").get_attribute("aria-valuetext")
        == "step 4: a 2.5e-7"
    )


def test_a_touched_step_stays_when_the_finger_lifts(show, lengths):
    page = show(lengths, phone=True)
    page.locator("#rl-sampled_tokens circle").first.tap()
    assert legend(page, "rl-sampled_tokens") == ["step 1", "a", "1,244"]


def test_a_bar_is_a_method_overall_after_rl(show, tmp_path):
    lines = [
        line | {"by": [f"hops={line['id']}"]}
        for line in [record(RIGHT[:2] + RIGHT) | {"id": "2"}, *scored(1, 1)]
    ]
    write_evaluation(write_run(tmp_path) / "eval", lines, before=scored(0, 3))
    page = show(tmp_path)
    assert "hops=2" in page.text_content("#scores") and "before RL" in page.text_content("#scores")
    assert texts(page, "#bars-searches .number") == ["1.50"]
