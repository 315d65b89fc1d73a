"""`compare` over seeds: which evaluations it averages, and what its intervals cover."""

import json

import numpy as np
import pytest
from evaluation_cases import evaluation, records
from scipy import stats

from srr1_jax import cli
from srr1_jax.evaluation import statistics
from srr1_jax.evaluation.compare import compare
from srr1_jax.evaluation.seeds import between, over_seeds
from srr1_jax.system.storage import locate, write_json


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 100)


def trained(folder, f1s, recipe, seed, step=5):
    sources = {"recipe": recipe, "seed": seed, "phase": "rl", "step": step}
    return evaluation(folder, records(f1s), sources, seed=seed, model=str(folder))


def scores(values, metric="reward"):
    return {("dev", ""): {str(n): {metric: value} for n, value in enumerate(values)}}


def test_two_seeds_of_one_recipe_are_averaged_and_are_no_gain(tmp_path, capsys):
    folders = [trained(tmp_path / f"run-{seed}", [f1] * 10, "a", seed) for seed, f1 in enumerate((0.1, 0.7))]
    rows, notes = compare(folders)
    assert [(row["run"], row.get("versus"), row.get("seeds")) for row in rows] == [
        ("run-0", None, None),
        ("run-1", None, None),
        ("run-… (2 seeds)", None, 2),
    ]
    assert not notes
    assert cli.main(["compare", *folders]) == 0
    assert "40.0 ± 42.4 [0.0, 100.0]" in capsys.readouterr().out


@pytest.mark.parametrize("other", [{"recipe": "b", "seed": 1}, {"recipe": "a", "seed": 1, "step": 9}])
def test_another_recipe_or_step_is_not_a_seed(tmp_path, other):
    folders = [trained(tmp_path / "a", [0], "a", 0), trained(tmp_path / "b", [1], **other)]
    assert [row.get("versus") for row in compare(folders).rows] == [None, None, "a"]
    assert [row.get("seeds") for row in compare([], [folders]).rows] == [None, None, 2]


def test_a_released_workdir_is_known_by_its_identity(tmp_path):
    for seed in (0, 1):
        evaluation(tmp_path / f"{seed}/eval", records([seed]), seed=seed, model=f"run {seed}, rl step 2")
        identity = {"format": 1, "settings": {"seed": seed, "train.batch": 4}}
        write_json(locate(tmp_path / f"{seed}/identity.json"), identity)
    assert compare([tmp_path / "0", tmp_path / "1"]).rows[-1]["seeds"] == 2


def test_two_recipes_are_compared_as_groups_in_any_order(tmp_path, capsys):
    f1s = {"a0": 0.1, "b1": 0.5, "a1": 0.3, "b0": 0.2}
    folders = [trained(tmp_path / name, [f1] * 4, name[0], int(name[1])) for name, f1 in f1s.items()]
    assert cli.main(["compare", *folders, "--format=json"]) == 0
    out, err = capsys.readouterr()
    (row,) = [row for row in json.loads(out) if "versus" in row]
    assert (row["run"], row["versus"], err) == ("b… (2 seeds)", "a… (2 seeds)", "")
    assert (row["f1"], row["spread"]["f1"]) == pytest.approx((0.15, np.std([0.1, 0.2], ddof=1)))
    assert row["intervals"]["f1"][0] < 0
    assert "b1 is one seed" in compare(folders[:3]).notes[0]


def test_one_model_sampled_twice_is_not_passed_off_as_two_trainings(tmp_path):
    folders = [evaluation(tmp_path / str(seed), records([seed]), seed=seed, model="m") for seed in (0, 1)]
    assert "is of sampling and not of training" in compare(folders).notes[0]


def test_seeds_must_be_distinct_folders(tmp_path, capsys):
    folder = trained(tmp_path / "a", [0], "a", 0)
    assert cli.main(["compare", "--seeds", folder, folder]) == cli.main(["compare"]) == 1
    assert "the same folder twice" in capsys.readouterr().err


def test_where_only_seeds_vary_the_intervals_are_students_and_welchs():
    ours, theirs = [0.5, 0.6, 0.9], [0.1, 0.15, 0.3]
    a, b = ([scores([value] * 5) for value in group] for group in (ours, theirs))
    for (row,), test in (
        (over_seeds(a), stats.ttest_1samp(ours, 0)),
        (between(a, b, matched=True), stats.ttest_rel(ours, theirs)),
        (between(a, b, matched=False), stats.ttest_ind(ours, theirs, equal_var=False)),
    ):
        assert row["intervals"]["reward"] == pytest.approx(list(test.confidence_interval()))


@pytest.mark.parametrize("between_seeds", [0.0, 1.0])
def test_equal_recipes_seldom_look_different(between_seeds):
    generator, holds_zero = np.random.default_rng(0), []
    for _ in range(200):
        difficulty = generator.normal(size=40)
        logits = difficulty + generator.normal(0, between_seeds, (6, 1))
        runs = [scores(each * 1.0, "em") for each in generator.logistic(size=(6, 40)) < logits]
        low, high = between(runs[:3], runs[3:], matched=False)[0]["intervals"]["em"]
        holds_zero.append(low <= 0 <= high)
    assert np.mean(holds_zero) >= 0.95
