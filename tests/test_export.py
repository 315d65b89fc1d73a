"""Exports of checkpoints that are saved here directly, with no training."""

import json
import os
import shutil
from pathlib import Path

import filelock
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import tiny
import transformers
from etils import epath

from srr1_jax import cli
from srr1_jax.agents import METHODS
from srr1_jax.config import load_config
from srr1_jax.config.inputs import portable_settings
from srr1_jax.config.loading import settings_of
from srr1_jax.errors import UserError
from srr1_jax.model.folder import ModelFiles, weights_fingerprint
from srr1_jax.model.layers import named
from srr1_jax.model.portable import portable_files
from srr1_jax.model.weights import load_model
from srr1_jax.run.checkpoint import Checkpoint, Saver
from srr1_jax.run.export import UNFINISHED, _card, export
from srr1_jax.run.exported import export_config, exported_settings

UP = "layers.mlp.up_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """In bfloat16 like a released model, and with one weight all ones, whose rounding is easy to tell."""
    folder = tiny.write_model(tmp_path_factory.mktemp("base"), rope_theta=1e6)
    model = tiny.torch_model(folder)
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data.fill_(1)
    model.generation_config.update(do_sample=True, top_k=20, repetition_penalty=1.1)
    model.bfloat16().save_pretrained(folder, max_shard_size="200KB")
    return folder


def save(folder, base, rank):
    """Adds 2**-7 to the first layer's ones, which bfloat16 holds, and 2**-9, which it drops, to the next."""
    config = load_config(
        None, {"model.path": base, "model.lora_rank": rank} | ({"model.lora_alpha": 1} if rank else {})
    )
    weights = {name: np.array(weight) for name, weight in named(load_model(base, lora_rank=rank)).items()}
    change = np.float32([2**-7, 2**-9])[:, None, None]
    if rank:
        weights = {name: weight for name, weight in weights.items() if ".lora_" in name}
        weights[f"{UP}.lora_a"][:], weights[f"{UP}.lora_b"][:] = 1, change
    else:
        weights[f"{UP}.weight"] += change
    run = {"phase": "rl", "config": portable_settings(config), "prompt": "Search."}
    run["identity"] = {"model.path": weights_fingerprint(base)}
    saver = Saver(epath.Path(folder), 1, ModelFiles.read(base), run)
    saver.save(3, {name: jnp.asarray(weight) for name, weight in weights.items()})
    saver.close()
    return Checkpoint.find(str(folder)), config


@pytest.fixture(scope="module")
def full(base, tmp_path_factory):
    return save(tmp_path_factory.mktemp("full"), base, 0)


@pytest.fixture(scope="module")
def whole(full, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("whole") / "new" / "out", os.umask(0o022)
    try:
        export(*full, str(folder))
    finally:
        os.umask(before)
    return folder


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def changed(checkpoint, settings):
    return load_config(checkpoint.run["config"], settings)


def test_every_file_follows_the_umask(whole):
    assert {path.stat().st_mode & 0o777 for path in whole.iterdir()} == {0o644}


def test_the_files_have_the_keys_that_transformers_4_reads(whole, base):
    files, before = ModelFiles.read(str(whole)), ModelFiles.read(base)
    config, tokenizer = files.json("config.json"), files.json("tokenizer_config.json")
    assert (config["torch_dtype"], config["dtype"], config["rope_theta"]) == ("float32", "float32", 1e6)
    assert (tokenizer["chat_template"], tokenizer["add_prefix_space"]) == (tiny.TEMPLATE, False)
    assert (
        tokenizer["additional_special_tokens"] == ["<|im_start|>"] and "extra_special_tokens" not in tokenizer
    )
    assert {type(merge) for merge in files.json("tokenizer.json")["model"]["merges"]} == {str}
    assert tokenizer["model_input_names"] == ["input_ids", "attention_mask"]
    question = "Alm has which river, café 12?"
    assert files.tokenizer.chat("Search.", question) == before.tokenizer.chat("Search.", question)
    assert files.tokenizer.end_ids == before.tokenizer.end_ids


def test_a_generic_tokenizer_gets_the_class_name_of_transformers_4(full):
    files, config = full[0].files, full[1]
    stated = files.json("tokenizer_config.json") | {"tokenizer_class": "TokenizersBackend"}
    written = portable_files(files.with_json("tokenizer_config.json", stated), config.eval)
    assert written.json("tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_generate_samples_as_evaluation_does(whole, full):
    stated, files = transformers.GenerationConfig.from_pretrained(whole), full[0].files
    assert (stated.do_sample, stated.temperature, stated.top_p) == (True, 0.7, 0.9)
    assert (stated.top_k, stated.repetition_penalty) == (0, 1)
    assert tuple(stated.eos_token_id) == files.tokenizer.end_ids
    greedy = portable_files(files, changed(full[0], {"eval.temperature": 0}).eval).json(
        "generation_config.json"
    )
    transformers.GenerationConfig(**greedy).validate(strict=True)
    assert greedy["do_sample"] is False


def test_a_mount_point_is_filled_where_it_stands(full, whole, tmp_path):
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    before = (tmp_path / "disk").stat().st_ino, tmp_path.stat().st_mtime_ns
    export(*full, str(tmp_path / "disk"))
    assert ((tmp_path / "disk").stat().st_ino, tmp_path.stat().st_mtime_ns) == before
    assert contents(tmp_path / "disk") == contents(whole) | {"lost+found": False}


def test_a_killed_export_never_looks_whole_and_is_done_again(full, whole, tmp_path, monkeypatch):
    """A copy of the folder before each move is what a kill at that moment would leave."""
    left, replace = [], Path.replace

    def watched(file, target):
        left.append(shutil.copytree(tmp_path / "out", tmp_path / f"killed{len(left)}"))
        return replace(file, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", watched)
        export(*full, str(tmp_path / "out"))
    assert len(left) == len(contents(whole))
    assert not [*tmp_path.glob("killed*/config.json"), *tmp_path.glob(".*"), *tmp_path.glob("*/.*")]
    for folder in (left[0], left[-1]):
        export(*full, str(folder))
        assert contents(folder) == contents(whole)


def test_a_failed_export_leaves_nothing(full, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "read_weight", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(*full, str(tmp_path))
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("names", [["README.md"], [".notes"], [f"{UNFINISHED}/lock", "notes.txt"]])
def test_a_users_files_are_never_replaced(full, tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    for output in (tmp_path, tmp_path / names[-1]):
        with pytest.raises(UserError, match="new or empty"):
            export(*full, str(output))
    assert {(tmp_path / name).read_text() for name in names} == {"mine"}


def test_a_running_export_is_left_alone(full, tmp_path):
    (tmp_path / UNFINISHED / "model").mkdir(parents=True)
    with filelock.FileLock(tmp_path / UNFINISHED / "lock"), pytest.raises(UserError, match="another export"):
        export(*full, str(tmp_path))
    assert (tmp_path / UNFINISHED / "model").is_dir()


@pytest.mark.parametrize("rank", [0, 1], ids=["full", "lora"])
def test_bfloat16_says_how_much_of_the_change_it_loses(base, full, tmp_path, capsys, rank):
    export(*(save(tmp_path / "run", base, rank) if rank else full), str(tmp_path / "out"), "bfloat16")
    assert "lost 20% of" in capsys.readouterr().err
    assert "lost 20% of" in (tmp_path / "out/README.md").read_text()
    layers = tiny.torch_model(tmp_path / "out").model.layers
    assert [layer.mlp.up_proj.weight.unique().tolist() for layer in layers] == [[1 + 2**-7], [1]]
    assert json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"] == "bfloat16"


def test_peft_loads_an_exported_adapter_and_full_weights_have_none(base, full, tmp_path):
    export(*save(tmp_path / "run", base, 1), str(tmp_path / "out"), adapter=True)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32")
    layers = model.merge_and_unload().model.layers
    assert [layer.mlp.up_proj.weight.unique().tolist() for layer in layers] == [[1 + 2**-7], [1 + 2**-9]]
    with pytest.raises(UserError, match="holds full weights and no adapter"):
        export(*full, str(tmp_path / "none"), adapter=True)
    assert not (tmp_path / "none").exists()


def test_a_full_export_needs_no_base_and_measures_against_no_other(full, random_model, tmp_path, capsys):
    for number, path in enumerate([str(tmp_path / "gone"), random_model]):
        export(full[0], changed(full[0], {"model.path": path}), str(tmp_path / str(number)), "bfloat16")
        assert "an unknown share" in capsys.readouterr().err


@pytest.mark.parametrize("method", [*METHODS, "/private/mine.py:METHOD"])
def test_the_card_describes_the_method_its_documents_and_how_to_serve(full, method):
    checkpoint = Checkpoint(full[0].path)
    checkpoint.run["config"]["method"] = method
    config = changed(checkpoint, {"agent.document_tokens": 999})
    card = _card(checkpoint, config, "")
    assert ("<documents_refine>" in card) == (method == "srr1")
    assert ("[2] TITLE: TEXT" in card and "999 tokens" in card) == (method in ("srr1", "srr1_keep"))
    assert ("not in this folder" in card) == (method not in METHODS)
    published = card + str(exported_settings(config))
    assert "/private" not in published and checkpoint.run["config"]["model.path"] not in published
    command = cli.parse(card.partition("    srr1 ")[2].splitlines()[0].split())
    assert (command.function, command.checkpoint) == ("serve", "THIS_FOLDER")


def test_an_export_searches_and_scores_as_its_run_did(full, tmp_path):
    checkpoint = Checkpoint(full[0].path)
    (tmp_path / "mine").mkdir()
    settings = {"retriever.backend": "hybrid", "retriever.encoder": "owner/encoder", "reward.count_start": 1}
    export(
        checkpoint,
        changed(checkpoint, settings | {"retriever.reranker": tmp_path / "mine"}),
        str(tmp_path / "out"),
    )
    brought = settings_of(export_config(str(tmp_path / "out"), None, {}))
    assert brought.items() >= (settings | {"retriever.reranker": "./mine"}).items()
