"""The values of a sample that depend on no pixel: its sizes, random parameters and regions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from datapipe.core.schema import F64, I32, I64
from datapipe.kernels.kernel import RowOperation, Schedule
from datapipe.kernels.language.control import Parameters, PointerTo
from datapipe.kernels.language.memory import Pointer
from datapipe.kernels.language.values import Value, constant
from datapipe.kernels.order import ORDER_PARAMETERS, IndexSampler
from datapipe.kernels.rng import RandomGenerator, derive_key
from datapipe.transforms.kernel_spec import VIEW_INDEX, ImageKernelSpec, PlannedStage
from datapipe.transforms.sizes import Region, Size, as_int32
from datapipe.transforms.stage import AccessPattern, StageContext


def cache_per_sample(
    compute_per_sample: Callable[[Any], Any], function: Callable[..., Any]
) -> Callable[..., Any]:
    """Return `function`, emitted once for each set of arguments, where the schedule prefers."""
    return functools.cache(lambda *arguments: compute_per_sample(lambda: function(*arguments)))


class SampleParameters:
    """Emits each value once.

    Args:
        spec: The kernel.
        runtime_parameters: Those of all stages.
        channel_indices: As in `StageContext`.
        get_key: Returns the sample's RNG key.
        get_source_size: Returns the sample's (height, width), if that varies.
        compute_per_sample: That of the `PixelSchedule`.
    """

    def __init__(
        self,
        spec: ImageKernelSpec,
        runtime_parameters: Pointer,
        channel_indices: list[Value],
        get_key: Callable[[], Value],
        get_source_size: Callable[[], tuple[Value, Value]],
        compute_per_sample: Callable[[Any], Any],
    ) -> None:
        self._spec, self._runtime_parameters = spec, runtime_parameters
        self._channel_indices, self._get_source_size = channel_indices, get_source_size
        self._get_key = cache_per_sample(compute_per_sample, get_key)
        self.get_size = cache_per_sample(compute_per_sample, self._compute_size)
        # Parameters may depend on the channel, so a loop over channels must compute them.
        is_unrolled = len(channel_indices) == spec.input_shape[2]
        compute = compute_per_sample if is_unrolled else _call_function
        self.get_parameters = cache_per_sample(compute, self._sample_parameters)
        self.get_region = cache_per_sample(compute, self._find_region)
        self._compute_per_sample = compute_per_sample
        self.get_branch = functools.cache(self._create_branch)

    @property
    def stages(self) -> Sequence[PlannedStage]:
        return self._spec.stages

    def _create_branch(self, stage_index: int, branch_index: int) -> "SampleParameters":
        stage = self._spec.stages[stage_index]
        input_shape = *stage.input_size, self._spec.get_channel_count(stage_index)
        stages = tuple(
            inner._replace(parameter_offset=stage.parameter_offset + inner.parameter_offset)
            for inner in stage.branches[branch_index]
        )
        return SampleParameters(
            self._spec._replace(stages=stages, input_shape=input_shape),
            self._runtime_parameters,
            self.get_channel_indices(stage_index),
            lambda: self._derive_key([*stage.rng_path, branch_index]),
            lambda: self.get_size(stage_index),
            self._compute_per_sample,
        )

    def _derive_key(self, path: Sequence[int]) -> Value:
        key: Value = self._get_key()
        return functools.reduce(derive_key, map(self._get_path_element, path), key)

    def create_context(self, stage_index: int) -> StageContext:
        stage = self._spec.stages[stage_index]
        return StageContext(
            self._spec.compute_dtype,
            self.get_size(stage_index),
            self.get_size(stage_index + 1),
            None,
            self.get_channel_indices(stage_index),
            self._spec.get_channel_count(stage_index),
            self._runtime_parameters + stage.parameter_offset,
            stage.parameter_count,
            None,
            None,
            functools.partial(self.get_region, stage_index + 1),
        )

    def get_channel_indices(self, stage_count: int) -> list[Value]:
        """Return the index of each of a pixel's values after that many stages."""
        count = self._spec.get_channel_count(stage_count)
        if count == self._spec.input_shape[2]:
            return self._channel_indices
        return [constant(index, I64) for index in range(count)]

    def _compute_size(self, stage_count: int) -> tuple[Size, Size]:
        """Return the size of the image after that many stages."""
        if stage_count:
            return self._spec.stages[stage_count - 1].get_output_size(
                *self.get_size(stage_count - 1)
            )
        size = self._spec.input_shape[:2]
        return self._get_source_size() if size[0] is None else size

    def _sample_parameters(self, stage_index: int) -> Sequence[Any]:
        stage = self._spec.stages[stage_index]
        if not stage.sample_parameters:
            return stage.static_arguments
        rng = RandomGenerator(self._derive_key(stage.rng_path))
        context = self.create_context(stage_index)
        parameters = stage.sample_parameters(rng, context, *stage.static_arguments)
        if not isinstance(parameters, Sequence) or any(value is rng for value in parameters):
            raise TypeError(f"sample_parameters must return a tuple without rng, got {parameters}")
        return parameters

    def _get_path_element(self, index: int) -> Value:
        if index == VIEW_INDEX:
            return (self._runtime_parameters + VIEW_INDEX).load().cast(I64)
        return constant(index, I64)

    def _find_region(self, stage_count: int) -> Region:
        """Return the pixels that later stages read, of the image after that many stages."""
        size, stages = self.get_size(stage_count), self._spec.stages
        # Another sample's parameters decide what a mixing stage reads.
        if stage_count < len(stages) and not (stage := stages[stage_count]).mixes_samples:
            if stage.find_input_region:
                context, parameters = (
                    self.create_context(stage_count),
                    self.get_parameters(stage_count),
                )
                output_region = self.get_region(stage_count + 1)
                return Region(*stage.find_input_region(context, output_region, *parameters)).clip(
                    *size
                )
            if stage.access_pattern is AccessPattern.POINTWISE:
                region: Region = self.get_region(stage_count + 1)
                return region
        return Region(0, 0, *size)


def _call_function(function: Callable[[], Any]) -> Any:
    return function()


@dataclass(frozen=True)
class RegionKernel:
    """Maps each sample's (height, width) to the `Region` that `spec` reads."""

    spec: ImageKernelSpec
    task_cost = 256

    @property
    def parameters(self) -> Parameters:
        arrays = {"sizes": PointerTo(I64), "regions": PointerTo(I64)}
        return {**ORDER_PARAMETERS, "parameters": PointerTo(F64), **arrays}

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        sampler, (parameters, sizes, regions) = IndexSampler(arguments, False), arguments[-3:]
        channels = [constant(index, I64) for index in range(self.spec.input_shape[2])]

        def store_region(size: Pointer, output_index: Value, *_: Any) -> None:
            region = SampleParameters(
                self.spec,
                parameters,
                channels,
                lambda: sampler.derive_sample_key(output_index),
                lambda: (size.load().cast(I32), (size + 1).load().cast(I32)),
                _call_function,
            ).get_region(0)
            for index, value in enumerate(region):
                (regions + (output_index * 4 + index)).store(as_int32(value).cast(I64))

        operation = RowOperation(1, I64.itemsize, 1, lambda row: sizes + row * 2, store_region)
        schedule.for_each_row(lambda output_indices: output_indices, [operation])
