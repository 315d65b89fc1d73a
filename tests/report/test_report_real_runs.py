"""The page of what `train` and `eval` really wrote, in headless Chromium."""

from collections import Counter

import runs
from report_cases import texts

from srr1_jax import api, cli


def test_two_runs_and_an_evaluation(show, fluent, tmp_path):
    folders = [tmp_path / name for name in ("run", "cut", "scores")]
    fluent |= {"data.eval": fluent["data.train"].replace("train.jsonl", "test.jsonl"), "eval.limit": 12}
    results = [
        api.train(None, fluent | {"workdir": folder, "agent.turn_tokens": tokens})
        for folder, tokens in zip(folders, (48, 8), strict=False)
    ]
    flags = ["--checkpoint", folders[0], "--output", folders[2], "--limit", 4, "--config.eval.samples=2"]
    assert cli.main(["eval", *map(str, flags)]) == 0
    page = show(*folders, episodes=60)

    scores = [result["rows"][-1]["em"] for result in results]
    assert scores[0] > scores[1]
    for sentence, result, score in zip(texts(page, ".headline"), results, scores, strict=False):
        assert f"from {100 * result['before'][-1]['em']:.1f} before RL to {100 * score:.1f} at" in sentence
    logged = [f"{100 * runs.metrics(folder)[-1]['em']:.4g}%" for folder in folders[:2]]
    assert texts(page, "#rl-em .legend :is(span, b)") == ["run", logged[0], "cut", logged[1]]

    assert texts(page, "#run-differences .name") == ["agent.turn_tokens"]
    assert texts(page, "#evaluation-differences .name") == ["eval.limit", "eval.samples"]
    assert page.is_visible("#run-differences") and not page.is_visible("#other-settings")

    assert page.is_visible("#sampled")
    sizes = Counter((e["run"], e["split"], e["group"]) for e in page.evaluate("DATA.episodes"))
    assert {(run, split, size) for (run, split, _), size in sizes.items()} == {
        (2, "evaluation", 2),
        *((run, split, 1) for run in (0, 1) for split in ("evaluation", "before RL")),
        *((run, "training", fluent["train.group"]) for run in (0, 1)),
    }
