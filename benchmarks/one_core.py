"""The plain and the CIFAR epoch, with all implementations pinned to one core. Requires Linux."""

import os

import torch

from benchmarks.augment import make_cifar_workload
from benchmarks.epoch import compare_interfaces, make_plain_workload
from benchmarks.harness import MNIST, ComparisonTable


def run_suite() -> None:
    if not hasattr(os, "sched_setaffinity"):
        return
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    workloads = {"plain epoch": make_plain_workload(MNIST), "CIFAR recipe": make_cifar_workload()}
    for name, (dataset, baselines) in workloads.items():
        table = ComparisonTable(f"One core: {name}", f"one core: {name}, against hand-written code")
        for batch_size in 128, 512:
            compare_interfaces(table, name, dataset, baselines, batch_size, target=1)
        table.print_rows()
