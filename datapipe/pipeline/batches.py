"""The iterables that `DataSet.batches` returns."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from datapipe.core.validation import validate_integer
from datapipe.pipeline.compiled_plan import Batch
from datapipe.pipeline.distributed import check_unsharded_pass
from datapipe.pipeline.epoch_tracker import EpochTracker, RandomAccessEpoch
from datapipe.pipeline.options import ResolvedOptions


class _DataSet(Protocol):
    _tracker: EpochTracker
    _options: ResolvedOptions
    _is_sharded: bool

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> None: ...


class Batches(abc.ABC):
    """An iterable with a length. Each pass over it is one whole new epoch."""

    batch_sampler = None  # Lightning expects it of an object that has a `sampler`.
    batch_size: int | None = None

    def __init__(self, dataset: _DataSet, shuffle: bool, progress: bool) -> None:
        self.dataset, self._shuffle, self._shows_progress = dataset, shuffle, progress

    @abc.abstractmethod
    def _count_batches(self) -> int | None: ...

    @abc.abstractmethod
    def _iterate_epoch(self) -> Iterator[Batch]: ...

    @abc.abstractmethod
    def _open_random_access_epoch(self) -> RandomAccessEpoch: ...

    def __len__(self) -> int:
        if (count := self._count_batches()) is None:
            raise TypeError("these batches have no len(), because their batch_sampler has none")
        return count

    def __bool__(self) -> bool:
        return self._count_batches() != 0

    def __iter__(self) -> Iterator[Batch]:
        # A generator: trainers create iterators that they never use, or use after loading a state.
        if not self.dataset._is_sharded:
            check_unsharded_pass(self._shuffle, self.dataset._options.is_evaluation)
        batches: Iterable[Batch] = self._iterate_epoch()
        if self._shows_progress:
            from tqdm.auto import tqdm

            title = f"epoch {self.dataset._tracker.epochs_completed}"
            batches = tqdm(batches, title, self._count_batches(), unit="batch")
        yield from batches

    @property
    def sampler(self) -> "Batches":
        """Where code written for a `DataLoader` finds `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Skip forward, never backward, to the epoch with this index. A loop need not call it.

        Lightning loads no state from a checkpoint saved between epochs, but it does call this.
        """
        self.dataset._tracker.skip_to_epoch(
            validate_integer("epoch", epoch, 0, 2**61), self._shuffle
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the data set's state. Lightning finds it here and stores it in its checkpoints."""
        return self.dataset.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call the data set's `load_state_dict`."""
        self.dataset.load_state_dict(state)

    def keras(self) -> Any:
        """Return the epochs as a `PyDataset`, for Keras 3's `fit`, `evaluate` and `predict`."""
        from datapipe.devices.frameworks.keras_adapter import KerasBatches

        compiled = self.dataset._tracker.compiled
        names = tuple(compiled.plan.batch_items) if compiled.plan.batch_type is tuple else ()
        if names[2:] == ("index",) and not compiled.python_steps:
            raise ValueError(
                f"Keras would use the last of fields={names} as sample weights: "
                "omit 'index', or arrange the batch with Apply(fn)"
            )
        return KerasBatches(len(self), self._shuffle, self._open_random_access_epoch)


class SizedBatches(Batches):
    """Batches of one size, in the data set's own order."""

    def __init__(
        self, dataset: _DataSet, batch_size: int, shuffle: bool, drop_last: bool, progress: bool
    ) -> None:
        super().__init__(dataset, shuffle, progress)
        self.batch_size, self._epoch_arguments = batch_size, (batch_size, shuffle, drop_last)
        count = self._count_samples()
        if shuffle and not count:
            raise ValueError(f"there are fewer samples than ranks in {dataset!r}")
        if drop_last and batch_size > count:
            raise ValueError(f"drop_last leaves no batch of {batch_size:,} from {count:,} samples")

    def _count_samples(self) -> int:
        tracker = self.dataset._tracker
        return tracker.shard.count_samples(tracker.compiled.sample_count, self._shuffle)

    def _count_batches(self) -> int:
        count, (batch_size, _, drop_last) = self._count_samples(), self._epoch_arguments
        return count // batch_size if drop_last else -(-count // batch_size)

    def _iterate_epoch(self) -> Iterator[Batch]:
        return self.dataset._tracker.iterate_epoch(*self._epoch_arguments)

    def _open_random_access_epoch(self) -> RandomAccessEpoch:
        return self.dataset._tracker.open_random_access_epoch(*self._epoch_arguments)

    def __repr__(self) -> str:
        return f"<{len(self):,} batches of {self.batch_size:,} from {self.dataset!r}>"


class SamplerBatches(Batches):
    """A batch for each list of indices that a user's iterable yields."""

    def __init__(self, dataset: _DataSet, batch_sampler: Any, progress: bool) -> None:
        if not isinstance(batch_sampler, Iterable):
            raise TypeError(f"batch_sampler must be an iterable of lists, got {batch_sampler!r}")
        if dataset._options.weights is not None:
            raise ValueError(
                "batch_sampler selects the samples, so the data set's weights must be None"
            )
        super().__init__(dataset, not dataset._options.is_evaluation, progress)
        self._sampler = batch_sampler

    def _count_batches(self) -> int | None:
        with contextlib.suppress(TypeError):  # torch's BatchSampler of an unsized sampler too.
            count = len(self._sampler)  # type: ignore[arg-type]
            return self.dataset._tracker.shard.count_samples(count, self._shuffle)
        return None

    def _iterate_epoch(self) -> Iterator[Batch]:
        tracker = self.dataset._tracker
        return tracker.iterate_sampler_epoch(self._sampler, self._shuffle, self._count_batches())

    def _open_random_access_epoch(self) -> RandomAccessEpoch:
        return self.dataset._tracker.open_random_access_sampler(self._sampler, self._shuffle)

    def set_epoch(self, epoch: int) -> None:
        """Also call `set_epoch` of the batch sampler, and of the sampler inside it."""
        super().set_epoch(epoch)
        for sampler in self._sampler, getattr(self._sampler, "sampler", None):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)

    def __repr__(self) -> str:
        return f"<batches of a {type(self._sampler).__name__} from {self.dataset!r}>"
