"""What differs on a real GPU or TPU machine, as far as a CPU can show it."""

import gzip
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import runs
import tiny

from srr1_jax.config import MeshConfig
from srr1_jax.episode import Question
from srr1_jax.errors import UserError
from srr1_jax.model import jax_setup, sharding
from srr1_jax.model.sizes import GIB, Hardware
from srr1_jax.platform import CPU, GPU, TPU
from srr1_jax.system import devices


def machine(root, *cards):
    for number, fields in enumerate(cards):
        (folder := root / f"sys/bus/pci/devices/0000:00:0{number}.0").mkdir(parents=True)
        for name, value in zip(("vendor", "class", "device"), fields, strict=True):
            (folder / name).write_text(value + "\n")
    return root


@pytest.fixture
def jax_settings():
    """Sets some of JAX's settings for the length of a test."""
    before = {name: jax.config.values[name] for name in ("jax_platforms", "jax_compilation_cache_dir")}
    before["jax_transfer_guard_device_to_device"] = None
    yield jax.config.update
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.parametrize(
    ("card", "cure"),
    [
        (("0x10de", "0x030200", "0x20b2"), r"\[cuda\].*580.*\[cuda12\]"),  # an A100 with no driver
        (("0x1ae0", "0xff0000", "0x006f"), r"\[tpu\]"),
        (("0x1ae0", "0x020000", "0x0042"), None),  # Google's network card
        (("0x10de", "0x040300", "0x1aef"), None),  # NVIDIA's audio
    ],
)
def test_an_unused_accelerator_is_refused_unless_the_cpu_is_asked_for(
    tmp_path, monkeypatch, jax_settings, card, cure
):
    look = jax_setup.unused_accelerator
    root = machine(tmp_path, card)
    monkeypatch.setattr(jax_setup, "unused_accelerator", lambda: look(root))
    jax_setup.start_jax(MeshConfig())
    jax_settings("jax_platforms", None)
    if cure:
        with pytest.raises(UserError, match=f"{cure}.*JAX_PLATFORMS=cpu"):
            jax_setup.start_jax(MeshConfig())
    else:
        jax_setup.start_jax(MeshConfig())


@pytest.mark.parametrize(
    ("platform", "processes", "cached"), [(GPU, 1, True), (GPU, 2, False), (CPU, 2, False), (TPU, 2, True)]
)
def test_only_tpu_hosts_share_a_compilation_cache(monkeypatch, jax_settings, platform, processes, cached):
    jax_settings("jax_compilation_cache_dir", None)
    monkeypatch.setattr(jax_setup, "platform_of", lambda _: platform)
    monkeypatch.setattr(jax_setup, "on_each_host", lambda _: None)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    jax_setup.start_jax(MeshConfig())
    assert bool(jax.config.values["jax_compilation_cache_dir"]) == cached


@pytest.mark.parametrize("stats", [None, {}, {"bytes_limit": 0}])
def test_a_card_that_reports_no_memory_is_looked_up(stats):
    card = SimpleNamespace(
        platform="gpu", device_kind="NVIDIA L4", process_index=0, memory_stats=lambda: stats
    )
    assert Hardware.of([card], GPU).device_bytes == int(21.9 * GIB)


@pytest.mark.accelerators
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_step_moves_nothing_from_device_to_device_outside_its_programs(
    fluent, use_devices, use_platform, jax_settings, platform
):
    use_devices(4)
    use_platform(platform)
    jax_settings("jax_transfer_guard_device_to_device", "disallow_explicit")
    with pytest.raises(jax.errors.JaxRuntimeError, match="device-to-device"):
        jax.numpy.zeros(8, device=jax.devices()[1])
    assert runs.train(fluent | {"train.steps": 1}) == 0


@pytest.mark.accelerators
def test_a_mesh_that_follows_a_tpus_links_gives_the_same_episodes(untrained, use_devices, monkeypatch):
    def play():
        stack = tiny.Stack.build(untrained | {"rollout.tensor": 2})
        groups = [[stack.job(Question(name, "Why?"), "tiny:EDITOR", "Search.")] for name in "ab"]
        episodes = stack.play(groups)
        np.testing.assert_allclose(stack.logprobs(episodes), tiny.sampler_logprobs(episodes), atol=1e-3)
        return [device.id for device in stack.runtime.mesh.devices.flat], tiny.sampled_ids(episodes)

    use_devices(4)
    expected = play()[1]
    ring = lambda shape, devices, **_: np.array(devices)[[0, 2, 3, 1]].reshape(shape)  # noqa: E731
    monkeypatch.setattr(sharding.mesh_utils, "create_device_mesh", ring)
    assert play() == ([0, 2, 3, 1], expected)


def test_export_starts_only_the_cpu(fluent, tmp_path):
    assert runs.train(fluent | {"train.steps": 1}) == 0
    words = ["export", "--checkpoint", fluent["workdir"], "--output", tmp_path / "out"]
    ((status, output),) = runs.finish(runs.start(words, JAX_PLATFORMS="a_back_end_that_fails,cpu"))
    assert status == 0, output


@pytest.mark.accelerators
def test_the_cuda_extra_does_no_harm_on_a_machine_without_a_gpu(untrained):
    words = ["plan", *runs.train_command(untrained)[1:]]
    ((status, output),) = runs.finish(runs.start(words, JAX_PLATFORMS="", JAX_SKIP_CUDA_CONSTRAINTS_CHECK=""))
    assert status == 0, output


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_runs_in_one_process_do_not_use_up_its_mappings(untrained, monkeypatch):
    def mappings():
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    def run(beta):
        stack = tiny.Stack.build(untrained | {"loss.beta": beta})
        episodes = stack.play([[stack.scripted(Question("q", "Alm"), ["</answer>"])]])
        stack.trainer.update([stack.trainer.batch(episodes, [1.0], 1.0)], 1e-3)
        return mappings()

    monkeypatch.setattr(jax_setup, "MOST_MAPPINGS", 0)
    first = run(0.011)
    monkeypatch.setattr(jax_setup, "MOST_MAPPINGS", 10**6)
    second, third = run(0.012), run(0.013)
    monkeypatch.setattr(jax_setup, "MOST_MAPPINGS", second)
    assert first < second < third and run(0.014) < third


def test_a_disk_too_small_for_the_checkpoints_is_found_before_the_first_step(fluent, monkeypatch, capsys):
    checkpoint = 12 * sum(w.size for w in tiny.Stack.build(fluent).trainer.trained.values())
    fluent |= {"checkpoint.keep": 1, "train.steps": 3}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.5 * checkpoint))
    assert runs.train(fluent) == 1
    assert "whose disk has" in capsys.readouterr().err and not runs.metrics(fluent["workdir"])
    assert runs.train(fluent | {"train.steps": 1}) == 0  # it saves only once
    assert runs.train(fluent) == 0  # one of the two is there already


@pytest.mark.large
def test_a_cpus_peak_is_measured_in_the_type_that_the_run_computes_in(fluent, monkeypatch):
    monkeypatch.setattr(devices, "matmul_rate", lambda _, dtype: 1e15 if dtype == "bfloat16" else 1.0)
    monkeypatch.setattr("srr1_jax.training.phases.rates_of", devices.rates_of.__wrapped__)
    assert runs.train(fluent | {"model.dtype": "bfloat16", "train.steps": 1}) == 0
    assert 0 < runs.lines(Path(fluent["workdir"], "metrics.jsonl"))[0]["mfu"] < 1


@pytest.mark.large
def test_a_step_logs_its_share_of_the_peak_and_its_tail_and_can_be_traced(fluent, monkeypatch):
    monkeypatch.setattr("srr1_jax.training.phases.rates_of", lambda *_: SimpleNamespace(peak=1e12))
    assert runs.train(fluent | {"log.profile_step": 2, "loss.kl_share": 1}) == 0
    workdir = Path(fluent["workdir"])
    line, episodes = (
        runs.lines(workdir / "metrics.jsonl")[1],
        runs.lines(workdir / "episodes/step-000002.jsonl"),
    )
    # Five passes in all. A sampled token meets every weight but the embedding; no token meets more.
    each = 5 * 2 * (2 * (64 * 192 + 3 * 64 * 128) + 64 * 512)
    sampled, read = (
        sum(episode[name] for episode in episodes) for name in ("sampled_tokens", "input_tokens")
    )
    assert 0.5 * each * sampled < line["mfu"] * line["seconds"] * 1e12 < each * (sampled + read)
    assert 0 <= line["rollout_tail_seconds"] < line["rollout_seconds"]
    assert line["sampled_tokens_max"] == max(episode["sampled_tokens"] for episode in episodes)

    (trace,) = workdir.glob("tensorboard/plugins/profile/*/*.trace.json.gz")
    assert all(f'"{name}"'.encode() in gzip.decompress(trace.read_bytes()) for name in ("rollouts", "update"))
    (programs,) = workdir.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert all(
        f"/{scope}/".encode() in programs.read_bytes() for scope in ("attention", "mlp", "logits", "sample")
    )
