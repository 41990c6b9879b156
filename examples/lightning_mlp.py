"""Train an MLP on MNIST with Lightning. Checkpoints include the data set's state."""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import datapipe as dp

MNIST = Path(__file__).resolve().parent.parent / "datasets" / "mnist"


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.layers(x), y)

    def test_step(self, batch):
        x, y = batch
        self.log("accuracy", (self.layers(x).argmax(1) == y).float().mean(), batch_size=len(y))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="the directory for checkpoints")
    parser.add_argument("--resume", type=Path, help="the checkpoint to resume from")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    train, _, test = dp.read_data_sets(MNIST, seed=0, framework="torch")
    torch.manual_seed(0)
    model = Classifier()
    trainer = lightning.Trainer(
        max_epochs=options.epochs,
        callbacks=ModelCheckpoint(
            options.output_directory, "{step}", every_n_train_steps=100, save_top_k=-1
        ),
        devices=1,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, train.batches(256), ckpt_path=options.resume)
    [metrics] = trainer.test(model, test.batches(1000, shuffle=False), verbose=False)
    print(f"test accuracy {metrics['accuracy']:.2%}")


if __name__ == "__main__":
    main()
