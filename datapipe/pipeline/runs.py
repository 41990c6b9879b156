"""One run of a compiled program, for some rows of a pass."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError
from datapipe.devices.device import Array, LaunchFuture
from datapipe.kernels.order import OrderArguments
from datapipe.pipeline.program import CompiledStep
from datapipe.profiling.timer import Timer

if TYPE_CHECKING:
    from datapipe.pipeline.compiled_plan import CompiledPlan
    from datapipe.sources.photos.batch import DecodedBatch


class EpochSlice(NamedTuple):
    """With the seed, this determines a pass: its sample `i` is at position `first + i * step`."""

    epoch: int = 0
    is_shuffled: bool = False
    first: int = 0
    step: int = 1


INDEXING = EpochSlice()  # Marks rows that are requested by index, and have no substitute.


class Rows(NamedTuple):
    """`row_count` samples of a pass from `start` on, which form batches of `batch_size`."""

    epoch_slice: EpochSlice
    start: int
    row_count: int
    batch_size: int
    # Rows of the columns, within range, in place of the pass's own. Positions still key the RNG.
    row_indices: NDArray[np.int64] | None = None


class Outputs(NamedTuple):
    """The arrays of a batch that several launches fill, and the first row of this one."""

    arrays: Sequence[Array]
    addresses: Sequence[int]
    offset: int = 0


class PendingRows(Protocol):
    def start_copies(self) -> None:
        """Wait for the rows of a staged plan, and start copying them to the device."""

    def wait(self) -> Sequence[Array]:
        """Complete the steps, and return each output's array."""


class Run:
    """One run of a program's steps. It owns all memory that their arguments refer to."""

    def __init__(self, compiled: "CompiledPlan", rows: Rows, outputs: Outputs | None) -> None:
        self._compiled, self._rows, self._outputs = compiled, rows, outputs
        for column in compiled.mapped_columns:
            column.check_readable()
        order = compiled.create_order_arguments(rows.epoch_slice, rows.start)
        start, step, epoch, _, seed, _, weights, _ = order
        buffer_order = OrderArguments(start, step, epoch, 0, seed, 0, weights, 1)
        self._uploaded_indices: Array = None
        if rows.row_indices is not None:
            device = compiled.program.input_device
            self._uploaded_indices = device.upload_array(rows.row_indices)
            order = buffer_order._replace(row_indices=device.get_address(self._uploaded_indices))
        self._arguments = [*order, *buffer_order, rows.batch_size, *compiled.program.constants]
        self._arrays: dict[int, Array] = {}  # By the index of their address among the arguments.
        self._copies: dict[int, Callable[[], Array]] = {}  # By the same index.
        self._future: LaunchFuture | None = None

    def start_first_step(self, is_caller_busy: bool) -> None:
        for step in self._compiled.program.steps[:1]:
            arguments = self.prepare_step(step)
            # The launch must not refer to this run, which refers to the launch.
            keep_alive = self._compiled, self._arrays, self._uploaded_indices
            self._future = step.kernel.start(
                self._rows.row_count,
                *arguments,
                keep_alive=keep_alive,
                is_caller_busy=is_caller_busy,
            )

    def start_copies(self) -> None:
        if future := self._future:
            self._future = None
            future.wait()
            for step in self._compiled.program.steps[1:2]:
                self._start_step_copies(step)

    def _start_step_copies(self, step: CompiledStep) -> None:
        for index in step.copied_indices:
            if index not in self._copies:
                self._copies[index] = self._compiled.plan.device.start_copy(self._arrays[index])

    def wait(self) -> Sequence[Array]:
        self.start_copies()
        return self.complete_steps(self._compiled.program.steps[1:])

    def add_decoded_images(
        self, argument_index: int, decoded: "DecodedBatch", pixels: Array
    ) -> None:
        """Pass the descriptors of `decoded`, whose buffer the device has as `pixels`."""
        device = self._compiled.plan.device
        descriptors = decoded.descriptors.copy()
        descriptors[:, 0] += device.get_address(pixels)
        uploaded = device.upload_array(descriptors)
        self._arrays[argument_index] = pixels, uploaded
        self._arguments[argument_index] = device.get_address(uploaded)

    def prepare_step(self, step: CompiledStep) -> Sequence[int]:
        """Copy the step's inputs and allocate its outputs, and return its kernel's arguments."""
        arguments, arrays, outputs = self._arguments, self._arrays, self._outputs
        self._start_step_copies(step)
        for index in step.copied_indices:
            arrays[index] = self._copies.pop(index)()
            arguments[index] = self._compiled.plan.device.get_address(arrays[index])
        for index, output_index, row_bytes, allocate in step.outputs:
            if outputs is None or output_index is None:
                arrays[index], arguments[index] = allocate(self._rows.row_count)
            else:
                arguments[index] = outputs.addresses[output_index] + outputs.offset * row_bytes
        return step.select_arguments(arguments)

    def complete_steps(self, steps: Sequence[CompiledStep]) -> Sequence[Array]:
        compiled, count, outputs = self._compiled, self._rows.row_count, self._outputs
        for step in steps:
            step.kernel.run(count, *self.prepare_step(step), keep_alive=self)
        for column in compiled.mapped_columns:
            column.check_unchanged()
        arrays = list(map(self._arrays.get, compiled.program.output_indices))
        if compiled.text_columns:
            row_indices = compiled.find_row_indices(self._rows)
            for index, text_column in compiled.text_columns.items():
                arrays[index] = text_column.read_rows(row_indices)
                if outputs:
                    outputs.arrays[index][outputs.offset : outputs.offset + count] = arrays[index]
        return outputs.arrays if outputs else arrays


class DecodingRun:
    """A run that starts by decoding, on other threads. Dropping it cancels that."""

    _future: Any = None

    def __init__(
        self, compiled: "CompiledPlan", rows: Rows, outputs: Outputs | None, timer: Timer | None
    ) -> None:
        (decoder, _), *other_decoders = compiled.program.decoders
        order = compiled.create_order_arguments(rows.epoch_slice, rows.start)

        device = self._device = compiled.plan.device
        copies = self._copies = list[Callable[[], Array]]()  # Those that have been started.

        # It must not refer to `self`, or dropping this run would not cancel the decoding.
        def run_kernels(first: "DecodedBatch") -> Sequence[Array]:
            # Every field follows the rows that were delivered, which may be substitutes.
            indices, batches = first.row_indices, [first]
            batches += [
                d.submit_rows(order, indices, _keep_batch).wait() for d, _ in other_decoders
            ]
            start_time = perf_counter()
            run = Run(compiled, rows._replace(row_indices=indices), outputs)
            copies.extend(device.start_copy(b.buffer[None]) for b in batches[len(copies) :])
            for (_, index), decoded in zip(compiled.program.decoders, batches, strict=True):
                run.add_decoded_images(index, decoded, copies.pop(0)())
            arrays = run.complete_steps(compiled.program.steps)
            if timer:
                timer.lap.read_seconds += sum(decoded.read_seconds for decoded in batches)
                timer.lap.decode_seconds += sum(decoded.decode_seconds for decoded in batches)
                timer.lap.transform_seconds += perf_counter() - start_time
            return arrays

        # A GPU's current stream belongs to the caller's thread.
        runs_on_thread = device.is_host and not other_decoders
        finish: Callable[[Any], Any] = run_kernels if runs_on_thread else _keep_batch
        self._complete: Callable[[Any], Sequence[Array]] = tuple if runs_on_thread else run_kernels
        find_substitute = None
        if compiled.plan.substitutes_rows and rows.epoch_slice is not INDEXING:
            find_substitute = functools.partial(compiled.find_substitute, rows.epoch_slice.epoch)
        row_indices = compiled.find_row_indices(rows)
        self._future = decoder.submit_rows(order, row_indices, finish, find_substitute)

    def start_copies(self) -> None:
        """Start the copy if decoding has ended. Otherwise the GPU will be waiting in any case."""
        if self._future.is_done and not (self._copies or self._device.is_host):
            with contextlib.suppress(DataError):  # `wait` raises it when its batch is requested.
                self._copies.append(self._device.start_copy(self._future.wait().buffer[None]))

    def wait(self) -> Sequence[Array]:
        return self._complete(self._future.wait())

    def __del__(self) -> None:
        if self._future:
            self._future.cancel()


def _keep_batch(decoded: "DecodedBatch") -> "DecodedBatch":
    return decoded
