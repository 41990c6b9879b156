"""Whole training recipes from decoded images, against torchvision v2 and Albumentations.

Each peer runs in its own processes, in the fastest of its forms. Times are for 1,000 samples.
"""

import contextlib
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import v2

import datapipe as dp
from benchmarks import recipe_loaders
from benchmarks.external_loaders.worker_client import WorkerClient, find_interpreter
from benchmarks.harness import ComparisonTable, consume_batches, measure_interleaved

SIZES = 32, 96, 224
PEERS = "torchvision", "albumentations", "albumentationsx"


@contextlib.contextmanager
def start_peers():
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        clients = []
        for name in PEERS:
            if not (interpreter := find_interpreter(name)):
                print(f"Skipping {name}, which is not installed: run `make external-loaders`")
                continue
            clients.append(
                WorkerClient(
                    name, interpreter, name, name, Path(directory), recipe_loaders.__name__
                )
            )
            stack.callback(clients[-1].close)
        yield clients


def make_dataset(name, size):
    views = recipe_loaders.build_torchvision_views(name, size) or [[dp.RandomRotate90()]]
    transforms = [dp.MultiView(views)] if len(views) > 1 else views[0]
    transforms += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    if name in recipe_loaders.RECIPE_NAMES:
        transforms += [v2.Normalize(recipe_loaders.MEAN, recipe_loaders.STD)]
    images = recipe_loaders.make_images(size)
    labels = np.arange(len(images)) % recipe_loaders.CLASS_COUNT
    return dp.DataSet(images, labels, transforms=[*transforms, *recipe_loaders.build_mixing(name)])


def measure_case(clients, name, size, trial_count):
    """Return the milliseconds for 1,000 samples, of datapipe and of each peer that has the case."""
    data = make_dataset(name, size)

    def measure_sample_seconds():
        start_time, epoch_count = time.perf_counter(), 0
        while time.perf_counter() - start_time < 0.2:
            consume_batches(data.batches(recipe_loaders.BATCH_SIZE))
            epoch_count += 1
        return (time.perf_counter() - start_time) / (epoch_count * len(data))

    functions = {"datapipe": measure_sample_seconds}
    for client in clients:
        if form := client.call_method("prepare", name, size):
            functions[f"{client.title} ({form})"] = functools.partial(client.call_method, "measure")
    return measure_interleaved(functions, trial_count, lambda function: 1000 * function())


def run_suite() -> None:
    table = ComparisonTable("Recipes, for 1,000 samples")
    with start_peers() as clients:
        for name in recipe_loaders.RECIPE_NAMES:
            for size in SIZES:
                timings = measure_case(clients, name, size, trial_count=3)
                for peer, target in ("torchvision", 4), ("albumentations", 2):
                    if baselines := {k: v for k, v in timings.items() if k.startswith(peer)}:
                        summary_name = f"{name}, against {peer}"
                        table.add_row(
                            f"{name}, {size}", timings["datapipe"], baselines, target, summary_name
                        )
    table.print_rows()
