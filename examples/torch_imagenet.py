"""Train ResNet-50 on an ImageNet directory as it is. A restarted job resumes after its last epoch.

torchrun --standalone --nproc-per-node 8 examples/torch_imagenet.py imagenet checkpoint.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as distributed
import torchvision
from torch import nn

import datapipe as dp

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="a directory with train/CLASS/*.JPEG and val/CLASS/*.JPEG")
    parser.add_argument("checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    device = f"cuda:{os.environ['LOCAL_RANK']}" if options.device == "cuda" else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    size, normalize = options.size, dp.Normalize(MEAN, STD)
    train, validation, _ = dp.load_splits(
        options.path,
        transforms=[dp.RandomResizedCrop(size), dp.RandomFlip(), normalize],
        eval_transforms=[dp.Resize(size * 8 // 7), dp.CenterCrop(size), normalize],
        channels=3,
        layout="NCHW",
        framework="torch",
        device=device,
        seed=0,
    )
    train, validation = train.shard(), validation.shard()

    model = torchvision.models.get_model(options.model, num_classes=train.num_classes).to(device)
    learning_rate = 0.1 * options.batch_size * distributed.get_world_size() / 256
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, 0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    components = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": train}
    if options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, map_location=device).items():
            components[name].load_state_dict(state)
    ddp_model = nn.parallel.DistributedDataParallel(model)

    while train.epochs_completed < options.epochs:
        model.train()
        for x, y in train.batches(options.batch_size, drop_last=True):
            with torch.autocast("cuda", torch.bfloat16, enabled=device != "cpu"):
                loss = nn.functional.cross_entropy(ddp_model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()

        # The number of batches may differ between ranks, so this loop has no collectives.
        model.eval()
        counts = torch.zeros(2, dtype=torch.int64, device=device)
        with torch.no_grad():
            for x, y in validation.batches(options.batch_size):
                counts[0] += (model(x).argmax(1) == y).sum()
                counts[1] += len(y)
        distributed.all_reduce(counts)
        if distributed.get_rank() == 0:
            # The rename is atomic, so an interrupted write leaves the previous checkpoint.
            temporary_path = options.checkpoint.with_suffix(".partial")
            torch.save({name: c.state_dict() for name, c in components.items()}, temporary_path)
            temporary_path.replace(options.checkpoint)
            accuracy = f"{counts[1]:,} samples, accuracy {counts[0] / counts[1]:.2%}"
            print(f"epoch {train.epochs_completed}: {accuracy}", flush=True)
    if distributed.get_rank() == 0:
        print(train.stopwatch.report())
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
