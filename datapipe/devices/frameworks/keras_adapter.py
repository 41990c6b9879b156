"""Epochs as Keras 3 reads them: batches by index, between two callbacks."""

import threading
from collections.abc import Callable
from typing import Any

import keras

from datapipe.devices.frameworks.call_stack import is_called_from


class KerasBatches(keras.utils.PyDataset):  # type: ignore[misc]
    """`open_epoch()` returns a `RandomAccessEpoch` of `batch_count` batches."""

    def __init__(self, batch_count: int, is_shuffled: bool, open_epoch: Callable[[], Any]) -> None:
        super().__init__()
        self._batch_count, self._is_shuffled = batch_count, is_shuffled
        self._open_epoch = open_epoch
        self._epoch: Any = None
        self._returned_count = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        # Keras calls this on the caller's thread, before it reads any batch.
        if self._is_shuffled and is_called_from("keras.", "predict"):
            raise ValueError(
                "predict() got shuffled batches, so its rows would not match the data set's: "
                "use for_evaluation().batches(...), or pass shuffle=False to batches()"
            )
        distribution = keras.distribution.distribution()
        if getattr(distribution, "auto_shard_dataset", False) and (
            getattr(distribution, "num_data_shards", 1) > 1
        ):
            raise ValueError(
                "Keras would give each process only some batches of its own epoch: pass "
                "auto_shard_dataset=False to the distribution, and call shard() on the data set"
            )
        return self._batch_count

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < self._batch_count:
            raise IndexError(f"batch index must be in range({self._batch_count}), got {index}")
        with self._lock:
            # Not in `on_epoch_begin`: Keras may read a few batches before it calls that.
            self._epoch = self._epoch or self._open_epoch()
            batch = self._epoch.get_batch(index)
            self._returned_count += 1
        return batch if isinstance(batch, tuple | list | dict) else (batch,)

    def on_epoch_end(self) -> None:
        """Keras also calls this after `steps_per_epoch`, and when it restarts its iterator."""
        with self._lock:
            if is_called_from("keras.", "reset"):  # The batches so far only built the model.
                self._returned_count = 0
            is_complete = self._returned_count >= self._batch_count
            if self._epoch:
                self._epoch.end_epoch(is_complete)
            self._epoch = None
            if is_complete:
                self._returned_count = 0
