"""Which settings count as differences."""

from report_cases import scored, write_evaluation, write_run

from srr1_jax.report.runs import SavedRun
from srr1_jax.report.settings import settings_tables
from srr1_jax.system.storage import read_json, write_json


def tables(*folders, private=False):
    return settings_tables([SavedRun.read(folder, folder.name) for folder in folders], private)


def test_what_was_not_recorded_is_no_difference(tmp_path):
    first = write_run(tmp_path / "a", settings={"workdir": "a", "agent.max_searches": 3})
    second = write_run(tmp_path / "b", settings={"workdir": "b", "agent.max_searches": 3, "train.group": 2})
    older = read_json(second / "config.json")
    del older["tools"]
    write_json(second / "config.json", older)
    found = tables(write_evaluation(tmp_path / "c", scored(1, 1)), first, second)
    assert found.runs == [["train.group", "–", "5", "2"]]
    assert found.evaluations == [["agent.max_searches", "5", "3", "3"]]
    assert {"workdir", "model.path", "tools.timeout"} < {row[0] for row in found.rest}


def test_two_evaluations_differ_in_their_weights(tmp_path):
    folders = [write_evaluation(tmp_path / name, scored(1, 1), weights=name) for name in "ab"]
    assert tables(*folders).evaluations == [["model.path", "a", "b"]]


def test_a_private_page_names_a_difference_whose_values_it_leaves_out(tmp_path):
    first = write_run(tmp_path / "a", settings={"agent.prompt_file": "secret"})
    second = write_run(tmp_path / "b")
    write_json(second / "config.json", read_json(second / "config.json") | {"options": {"depth": 2}})
    assert tables(first, second, private=True).runs == [
        ["agent.prompt_file", "(left out)", "(left out)"],
        ["options.depth", "–", "2"],
    ]
