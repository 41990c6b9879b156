"""The description of an image kernel. Equal descriptions share their compiled code."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from datapipe.core.schema import DType, FieldKind
from datapipe.transforms.stage import AccessPattern

MAX_UNROLLED_CHANNELS = 4  # More channels are computed one at a time, so that code stays small.
# In an RNG path, the index of a view. It precedes the stages' run-time parameters in memory, so
# that views of equal recipes share their code.
VIEW_INDEX = -1


class PlannedStage(NamedTuple):
    """The parts of a `Stage` that determine its code, and the planner's decisions."""

    transform_name: str
    # The transform's index, then for all but its first random stage, that stage's ordinal.
    rng_path: tuple[int, ...]
    mixes_samples: bool
    access_pattern: AccessPattern
    emitters: tuple[tuple[FieldKind, Callable[..., Any]], ...]
    sample_parameters: Callable[..., Sequence[Any]] | None
    static_arguments: tuple[Hashable, ...]
    parameter_offset: int
    parameter_count: int
    input_size: tuple[Any, Any]  # Integers, or None if the size varies by sample.
    output_size: tuple[Any, Any]
    compute_output_size: Callable[..., Sequence[Any]] | None  # Of a size that varies and changes.
    min_input_size: tuple[int, ...]
    find_input_region: Callable[..., Any] | None
    cost: int
    materializes_input: bool
    output_channel_count: int | None = None  # If the stage changes it.
    # Their RNG paths and parameter offsets are relative to this stage's.
    branches: tuple[tuple[Any, ...], ...] = ()  # Of `PlannedStage`.

    def get_output_size(self, height: Any, width: Any) -> tuple[Any, Any]:
        if self.output_size[0] is not None:
            return self.output_size
        if self.compute_output_size:
            height, width = self.compute_output_size(height, width, *self.static_arguments)
        return height, width


class ImageStorage(enum.Enum):
    """What a row of the kernel's image source is."""

    DENSE = enum.auto()  # The pixels.
    RAGGED = enum.auto()  # The pixels' address, and the image's height and width, as int64.
    # Those, and the top, left, height and width of the stored part. The rows are in output order.
    REGIONS = enum.auto()


class ImageKernelSpec(NamedTuple):
    input_dtype: DType
    input_shape: tuple[Any, Any, int]
    scale: float
    compute_dtype: DType
    stages: tuple[PlannedStage, ...]
    output_dtype: DType
    is_channels_first: bool
    is_input_channels_first: bool = False
    storage: ImageStorage = ImageStorage.DENSE

    @property
    def output_shape(self) -> tuple[int, int, int]:
        height, width = self.stages[-1].output_size if self.stages else self.input_shape[:2]
        return height, width, self.get_channel_count(len(self.stages))

    def get_channel_count(self, stage_count: int) -> int:
        """Return the channel count of the image after that many stages."""
        counts = (stage.output_channel_count for stage in reversed(self.stages[:stage_count]))
        return next(filter(None, counts), self.input_shape[2])
