"""Each trainer and process group, as two real processes on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap

import pytest

from tests.frameworks.libraries import import_keras
from tests.helpers import ROOT, import_optional_module

PRELUDE = """
import json, os, sys
import numpy as np
import datapipe as dp

data = dp.DataSet(np.zeros((12, 1)), np.arange(12), framework=sys.argv[1])
report = {}

def read_labels(batches):
    return [label for _, y in batches for label in y.tolist()]

def get_error_message(function):
    try:
        function()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
"""


def run_ranks(script, framework, tmp_path):
    """Return the `report` of each of two ranks."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    path = tmp_path / "rank.py"
    path.write_text(
        f"{PRELUDE}{textwrap.dedent(script)}\njson.dump(report, open(sys.argv[2], 'w'))"
    )
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "JAX_PLATFORMS": "cpu",
        "KERAS_BACKEND": "jax",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, path, framework, f"{rank}.json"],
            cwd=tmp_path,
            env={**environment, "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01"]


def assert_shards_cover_dataset(reports):
    assert sorted(reports[0]["sharded"] + reports[1]["sharded"]) == list(range(12))


def test_accelerate_requires_sharding(tmp_path):
    import_optional_module("accelerate")
    script = """
        from accelerate import Accelerator
        prepare = Accelerator(cpu=True).prepare
        report["shuffled"] = get_error_message(lambda: list(prepare(data.batches(3))))
        ordered = data.batches(3, shuffle=False)
        report["in order"] = get_error_message(lambda: list(prepare(ordered)))
        report["sharded"] = read_labels(prepare(data.shard().batches(3)))
        report["single shard"] = sorted(read_labels(prepare(data.shard(0, 1).batches(3))))
        report["evaluation"] = read_labels(prepare(data.for_evaluation().batches(3)))
    """
    reports = run_ranks(script, "torch", tmp_path)
    assert_shards_cover_dataset(reports)
    for report in reports:
        assert "Accelerate does not shard" in report["shuffled"]
        assert report["in order"] == report["shuffled"]
        assert report["single shard"] == report["evaluation"] == list(range(12))


def test_fabric_and_lightning_require_sharding(tmp_path):
    import_optional_module("lightning")
    script = """
        import lightning, torch
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        set_up = fabric.setup_dataloaders
        report["fabric setup"] = get_error_message(lambda: list(set_up(data.batches(3))))
        report["fabric"] = get_error_message(lambda: list(data.batches(3)))
        report["sharded"], report["validation"] = [], []

        class Recorder(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, batch):
                report["sharded"] += batch[1].tolist()
                return self.weight * batch[0].sum()

            def validation_step(self, batch):
                report["validation"] += batch[1].tolist()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        def fit(*loaders):
            lightning.Trainer(
                accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
            ).fit(Recorder(), *loaders)

        report["lightning"] = get_error_message(lambda: fit(data.batches(3)))
        fit(data.shard().batches(3), data.batches(3, shuffle=False))
    """
    reports = run_ranks(script, "torch", tmp_path)
    assert_shards_cover_dataset(reports)
    for report in reports:
        assert report["fabric setup"]
        assert "Lightning does not shard" in report["fabric"]
        assert report["lightning"] == report["fabric"]
        assert report["validation"] == list(range(12))


def test_nccl_group_synchronizes_seed_without_gpu(tmp_path):
    import_optional_module("torch")
    script = """
        import torch.distributed as distributed
        distributed.init_process_group("gloo")
        gather, groups = distributed.all_gather_object, []
        distributed.get_backend = lambda group=None: "nccl"
        distributed.all_gather_object = lambda *a: groups.append(a[2] is not None) or gather(*a)
        report["sharded"] = read_labels(data.shard().batches(3))
        report["unsharded"] = len(read_labels(data.batches(3)))
        report["used separate group"] = groups
        distributed.barrier()
    """
    reports = run_ranks(script, "torch", tmp_path)
    assert_shards_cover_dataset(reports)
    assert (reports[0]["used separate group"], reports[0]["unsharded"]) == ([True], 12)


@pytest.mark.skipif(sys.platform != "linux", reason="JAX's CPU collectives")
def test_jax_distributed_group_shares_one_order(tmp_path):
    import_keras()
    script = """
        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        rank = int(os.environ.pop("RANK"))
        del os.environ["WORLD_SIZE"]
        import jax
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        report["sharded"] = read_labels(data.shard().batches(3))
        report["other data"] = get_error_message(data.subset(slice(10 + rank)).shard)
        import keras
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        report["keras"] = get_error_message(lambda: model.fit(data.shard().batches(3).keras()))
    """
    reports = run_ranks(script, "jax", tmp_path)
    assert_shards_cover_dataset(reports)
    assert "different data sets" in reports[0]["other data"]
    # Old releases of Keras reject every PyDataset here.
    assert re.search("auto_shard_dataset=False|multi-worker", reports[0]["keras"])


@pytest.mark.skipif("not config.getoption('--gpu')", reason="needs --gpu")
def test_real_nccl_group_shards_before_ranks_select_gpus(cupy, tmp_path):
    script = """
        import torch.distributed as distributed
        distributed.init_process_group("nccl")
        report["sharded"] = read_labels(data.with_options(device="cuda").shard().batches(3))
    """
    assert_shards_cover_dataset(run_ranks(script, "torch", tmp_path))
