"""Train on MNIST in several processes. A restarted job resumes from its last checkpoint.

torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py checkpoint.pt
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import nn

import datapipe as dp

MNIST = Path(__file__).resolve().parent.parent / "datasets" / "mnist"


def save_checkpoint(path: Path, step: int, components: dict) -> None:
    states = {name: component.state_dict() for name, component in components.items()}
    # The rename is atomic, so a process killed while writing leaves the previous checkpoint intact.
    temporary_path = path.with_suffix(".partial")
    torch.save({"step": step, **states}, temporary_path)
    temporary_path.replace(path)


def load_checkpoint(path: Path, components: dict) -> int:
    checkpoint = torch.load(path)
    for name, component in components.items():
        component.load_state_dict(checkpoint[name])
    return checkpoint["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--samples", type=int, help="the maximum number of training samples")
    parser.add_argument("--save-every", type=int, default=200, metavar="STEPS")
    options = parser.parse_args()

    distributed.init_process_group("gloo")
    is_rank_zero = distributed.get_rank() == 0
    batch_options = {"reshape": True, "framework": "torch"}
    transforms = [dp.RandomCrop(28, padding=1)]
    train = dp.MnistDataSet(MNIST, transforms=transforms, seed=0, **batch_options)
    train = train.subset(slice(options.samples)).shard()
    test = dp.MnistDataSet(MNIST, "test", **batch_options).shard()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    components = {"model": model, "optimizer": optimizer, "data": train}
    step = load_checkpoint(options.checkpoint, components) if options.checkpoint.exists() else 0
    ddp_model = nn.parallel.DistributedDataParallel(model)
    if is_rank_zero:
        print(f"starting at step {step}", flush=True)

    while train.epochs_completed < options.epochs:
        for x, y in train.batches(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(ddp_model(x), y).backward()
            optimizer.step()
            step += 1
            if is_rank_zero and step % options.save_every == 0:
                save_checkpoint(options.checkpoint, step, components)
                print(f"saved step {step}", flush=True)

    # The number of unshuffled batches may differ between ranks, so this loop has no collectives.
    counts = torch.zeros(2, dtype=torch.int64)
    with torch.no_grad():
        for x, y in test.batches(1000, shuffle=False):
            counts += torch.tensor([(model(x).argmax(1) == y).sum(), len(y)])
    distributed.all_reduce(counts)
    if is_rank_zero:
        save_checkpoint(options.checkpoint, step, components)
        print(f"{counts[1]:,} samples, test accuracy {counts[0] / counts[1]:.2%}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
