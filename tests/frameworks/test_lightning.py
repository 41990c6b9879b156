import pytest

from tests import reference
from tests.frameworks.libraries import LIGHTNING_WARNINGS
from tests.helpers import import_optional_module, make_indexed_dataset

pytestmark = LIGHTNING_WARNINGS


def fit_model(
    checkpoint_directory,
    checkpoint_options,
    checkpoint_path=None,
    validate=False,
    batch_sampler=None,
    **options,
):
    """Return the labels of each training step of three epochs."""
    lightning, torch = import_optional_module("lightning"), import_optional_module("torch")
    label_log = []

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            label_log.append(batch[1].tolist())
            return self.weight * batch[0].sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
        checkpoint_directory, "{step}", save_top_k=-1, **checkpoint_options
    )
    output_options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=checkpoint_callback, **output_options, **options
    )
    data = make_indexed_dataset(10, seed=3, framework="torch")
    validation = data.batches(4, shuffle=False) if validate else None
    batches = data.batches(4)
    if batch_sampler:
        batches = data.with_fields(name=list("abcdefghij")).batches(batch_sampler=batch_sampler)
    trainer.fit(Recorder(), batches, validation, ckpt_path=checkpoint_path)
    return label_log


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("batch_count", [3, 2])
@pytest.mark.parametrize(
    "checkpoint_options", [{"every_n_train_steps": 1}, {}], ids=["steps", "epochs"]
)
def test_training_resumes_from_every_checkpoint(
    tmp_path, checkpoint_options, batch_count, validate
):
    options = {"validate": validate, "limit_train_batches": batch_count}
    expected = fit_model(tmp_path, checkpoint_options, **options)
    orders = [reference.compute_order(10, 3, epoch).tolist() for epoch in range(3)]
    assert expected == [order[4 * n : 4 * n + 4] for order in orders for n in range(batch_count)]
    for step in (
        range(1, 2 * batch_count + 1) if checkpoint_options else (batch_count, 2 * batch_count)
    ):
        resumed = fit_model(
            tmp_path / str(step), checkpoint_options, tmp_path / f"step={step}.ckpt", **options
        )
        assert resumed == expected[step:], step


@pytest.mark.parametrize("step", [2, 3, 4])
def test_training_with_text_and_a_batch_sampler_resumes(tmp_path, step):
    checkpoint_options, sampler = {"every_n_train_steps": 1}, [[1, 2], [9], [4, 4, 0]]
    assert fit_model(tmp_path, checkpoint_options, batch_sampler=sampler) == 3 * sampler
    path = tmp_path / f"step={step}.ckpt"
    resumed = fit_model(tmp_path / "resumed", checkpoint_options, path, batch_sampler=sampler)
    assert resumed == (3 * sampler)[step:]
