"""Short runs of each example, with its real framework."""

import os
import re
import runpy
import signal
import socket
import subprocess
import sys

import pytest
from PIL import Image

from tests.frameworks.libraries import LIGHTNING_WARNINGS, import_keras
from tests.helpers import ROOT, import_optional_module, make_random_array

EXAMPLES = ROOT / "examples"


def parse_accuracy(output):
    return float(re.search(r"accuracy ([\d.]+)%", output)[1])


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return parse_accuracy(capsys.readouterr().out)

    return run_example


def assert_same_weights(first_path, second_path, key):
    torch = import_optional_module("torch")
    first_weights, second_weights = (torch.load(path)[key] for path in (first_path, second_path))
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=0)


def test_torch_cnn_reaches_expected_accuracy(run_example):
    import_optional_module("torch")
    assert run_example("torch_cnn.py", "--epochs", 2, "--samples", 2500) > 85


def test_submission_lists_each_test_file_with_its_class(run_example, tmp_path):
    levels = {"dark": 20, "light": 220}
    for name, level in levels.items():
        for path in [*(f"train/{name}/{n}.png" for n in range(5)), f"test/{level}.png"]:
            (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (32, 32), level).save(tmp_path / "data" / path)
    assert run_example("submission.py", tmp_path / "data", tmp_path / "result.csv") == 100
    lines = (tmp_path / "result.csv").read_text().split()
    assert lines == ["file,label", "20.png,dark", "220.png,light"]


def test_torch_table_reaches_expected_accuracy(run_example, tmp_path):
    import_optional_module("torch")
    rows = make_random_array((2000, 2), "f8")
    lines = [f"{a:.3f},note,{b:.3f},{int(a * b > 0)}" for a, b in rows]
    (path := tmp_path / "table.csv").write_text("\n".join(["a,comment,b,agrees", *lines]))
    assert run_example("torch_table.py", path, "--features", "a", "b", "--target", "agrees") > 90


def test_jax_mlp_reaches_expected_accuracy(run_example):
    import_optional_module("jax")
    assert run_example("jax_mlp.py", "--epochs", 1) > 90


def test_keras_mlp_reaches_expected_accuracy(run_example):
    import_keras()
    assert run_example("keras_mlp.py", "--epochs", 1) > 90


@LIGHTNING_WARNINGS
def test_lightning_mlp_resumes_to_identical_weights(run_example, tmp_path):
    import_optional_module("lightning")
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    accuracy = run_example("lightning_mlp.py", uninterrupted, "--epochs", 1)
    resumed_accuracy = run_example(
        "lightning_mlp.py", resumed, "--epochs", 1, "--resume", uninterrupted / "step=100.ckpt"
    )
    assert resumed_accuracy == accuracy > 88
    assert_same_weights(uninterrupted / "step=200.ckpt", resumed / "step=200.ckpt", "state_dict")


# Each rank runs the example, and receives SIGKILL after the optimizer step KILL_AT_STEP.
RANK_SCRIPT = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

step_counter = itertools.count(1)

def kill_process(*arguments):
    if str(next(step_counter)) == os.environ["KILL_AT_STEP"]:
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(kill_process)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_ddp_job(checkpoint, kill_at_step=None):
    arguments = [checkpoint, "--epochs=3", "--samples=2001", "--save-every=7"]
    return run_torchrun(checkpoint.parent, "torch_ddp.py", arguments, kill_at_step)


def run_torchrun(directory, name, arguments, kill_at_step=None):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    script = directory / "rank.py"
    script.write_text(RANK_SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", script]
    command += [EXAMPLES / name, *arguments]
    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "KILL_AT_STEP": str(kill_at_step),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as job:
        try:
            output = job.communicate(timeout=240)[0]
        finally:
            job.send_signal(signal.SIGTERM)  # torchrun forwards it to the remaining ranks.
    assert (job.returncode == 0) == (kill_at_step is None), output
    return output


def test_killed_ddp_job_resumes_to_identical_weights(tmp_path):
    import_optional_module("torch")
    uninterrupted, resumed = tmp_path / "uninterrupted.pt", tmp_path / "resumed.pt"
    output = run_ddp_job(uninterrupted)
    assert "10,000 samples" in output
    assert parse_accuracy(output) > 70
    assert "accuracy" not in run_ddp_job(resumed, kill_at_step=24)  # An epoch has 16 steps.
    assert "starting at step 21" in run_ddp_job(resumed)
    assert_same_weights(uninterrupted, resumed, "model")


def test_imagenet_job_evaluates_each_photo_once(tmp_path):
    import_optional_module("torchvision")
    for index, split in enumerate(["train"] * 8 + ["val"] * 3):
        (directory := tmp_path / "photos" / split / f"n{index % 2}").mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (40 + index, 70 - index), 200 * (index % 2)).save(
            directory / f"{index}.JPEG"
        )
    arguments = [
        tmp_path / "photos",
        tmp_path / "checkpoint.pt",
        "--model=squeezenet1_1",
        "--size=32",
    ]
    arguments += ["--epochs=2", "--batch-size=2", "--device=cpu"]
    assert "epoch 2: 3 samples" in run_torchrun(tmp_path, "torch_imagenet.py", arguments)


def test_simclr_reaches_expected_accuracy(run_example):
    import_optional_module("torch")
    assert run_example("torch_simclr.py", "--epochs", 3, "--samples", 5000) > 85
