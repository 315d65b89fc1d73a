"""The count of answerable questions with which `prepare` and `train` begin."""

import json

import runs

from srr1_jax import cli


def test_prepare_and_train_count_answers_in_the_corpus_the_hits_and_the_context(untrained, tmp_path, capsys):
    passages = {"river": "Tarn flows.", "mayor": f"{'Rain ' * 60}Odo rules.", "soup": "Stew is eaten."}
    answers = {"river": "Tarn", "mayor": "Odo", "dish": "Stew", "hill": "Fuji", "Is it wet": "yes"}
    (tmp_path / "corpus.json").write_text(json.dumps([{"title": k, "text": v} for k, v in passages.items()]))
    (tmp_path / "train.json").write_text(
        json.dumps([{"question": k, "answer": v} for k, v in answers.items()])
    )
    settings = untrained | {
        "data.train": tmp_path / "train.json",
        "retriever.corpus": tmp_path / "corpus.json",
    }
    settings |= {"agent.document_tokens": 40, "workdir": tmp_path / "run", "train.steps": 0}
    for command in ("prepare", "train"):
        assert cli.main([command, *runs.train_command(settings)[1:]]) == 0
        assert (
            "of 4 questions, the corpus holds the answer to 3; a search has it in its top 1 for 2, "
            "and for 1 after the cut to 40 tokens"
        ) in "".join(capsys.readouterr())
