"""The steps that turn rows of columns into a batch. A plan does not depend on the seed."""

import functools
import itertools
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.schema import I64, U8, DType, Field, FieldKind, Schema
from datapipe.devices.cpu import CPU
from datapipe.devices.device import Device
from datapipe.kernels.composite import MAX_PARAMETERS, CompositeKernel
from datapipe.kernels.gather import Convert, Encoding, GatherKernel
from datapipe.kernels.kernel import Kernel
from datapipe.transforms.base import Transform
from datapipe.transforms.image_kernel import ImageKernel
from datapipe.transforms.kernel_spec import ImageKernelSpec, ImageStorage
from datapipe.transforms.planner import TransformPlan, split_kernel_spec
from datapipe.transforms.user_functions import Apply

if TYPE_CHECKING:
    from datapipe.sources.photos.column import EncodedColumn

_MAX_GATHERED_FIELDS = 128  # In one kernel, so that it has at most `MAX_PARAMETERS`.


class FieldPlan(NamedTuple):
    """How one array of a batch is computed from a column."""

    column: BaseColumn
    field: Field  # In a batch.
    encoding: Encoding | None  # None for text, which the host selects.
    image_spec: ImageKernelSpec | None = None  # Replaces the encoding, if it is required.
    transform_plan: TransformPlan | None = None
    follows_image: bool = False  # The first image's kernel computes it, so stages can change it.
    view_index: int | None = None  # Among the views of a `MultiView`, which share their column.

    @property
    def runtime_parameters(self) -> tuple[float, ...]:
        """The view's index, and then the stages' parameters, which kernels get the address of."""
        parameters = self.transform_plan.runtime_parameters if self.transform_plan else ()
        return self.view_index or 0, *parameters


class BufferSpec(NamedTuple):
    """A row for each sample of a launch."""

    field_name: str
    role: str  # "output", or a temporary's purpose.
    row_shape: tuple[int, ...]
    dtype: DType

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


Input: TypeAlias = BaseColumn | BufferSpec


class KernelCall(NamedTuple):
    """A kernel that takes a source, its stride and an output for each field."""

    kernel: Kernel
    inputs: tuple[Input, ...]  # Columns, or else buffers, which are in the order of the outputs.
    outputs: tuple[BufferSpec, ...]
    runtime_parameters: tuple[float, ...] | None = None  # Only image kernels take them.


class ReadStep(NamedTuple):
    """Have the operating system read the upcoming rows of a memory-mapped column."""

    column: BaseColumn


class DecodeStep(NamedTuple):
    """On the host, put the part of each image that a kernel reads into one buffer."""

    column: BaseColumn  # Of encoded images, or of ragged ones that do not fit the device.
    views: tuple[FieldPlan, ...]
    descriptors: BufferSpec


class KernelStep(NamedTuple):
    """Run independent kernels in one launch."""

    calls: tuple[KernelCall, ...]
    device: Device

    @property
    def kernel(self) -> Kernel:
        indirect_parameters, stop = [], 0
        for call in self.calls:
            stop += len(call.kernel.parameters)
            indirect_parameters += [
                stop + 3 * index
                for index, source in enumerate(call.inputs, -len(call.inputs))
                if isinstance(source, IndirectColumn) and not source.field.is_ragged
            ]
        kernels = tuple(call.kernel for call in self.calls)
        is_plain = len(kernels) == 1 and not indirect_parameters
        return kernels[0] if is_plain else CompositeKernel(kernels, tuple(indirect_parameters))

    @property
    def outputs(self) -> list[BufferSpec]:
        return [output for call in self.calls for output in call.outputs]


class CopyStep(NamedTuple):
    """Replace host buffers by their copies on the device."""

    buffers: tuple[BufferSpec, ...]
    device: Device


class PythonStep(NamedTuple):
    """Call a user's function on each exported batch."""

    function: Callable[[Any], Any]


Step: TypeAlias = ReadStep | DecodeStep | KernelStep | CopyStep | PythonStep


@dataclass(frozen=True, eq=False)
class BatchPlan:
    """The fields of a batch, and the steps that compute them on a device."""

    table: SampleTable  # With the options applied to its class labels.
    fields: Mapping[str, FieldPlan]  # It may have an image that only the labels depend on.
    # For each item of a batch, the name of its field, or those of its views.
    batch_items: Mapping[str, str | tuple[str, ...]]
    batch_type: type | None  # `dict`, `tuple`, or None for the only item itself.
    label_field: Field | None  # Of `DataSet.labels`, also if batches omit them.
    transforms: tuple[Transform, ...]
    evaluation_transforms: tuple[Transform, ...]
    transform_plan: TransformPlan  # Of the first view of the first image field.
    cumulative_weights: Column | None
    device: Device
    substitutes_rows: bool  # Whether on_error="skip" may replace a sample by another.
    is_staged: bool = False  # The columns do not fit the device, and stay on the host.

    @functools.cached_property
    def output_names(self) -> tuple[str, ...]:
        items = ([item] if isinstance(item, str) else item for item in self.batch_items.values())
        return tuple(itertools.chain.from_iterable(items))

    @property
    def output_schema(self) -> Schema:
        return {name: self.fields[name].field for name in self.output_names}

    @property
    def outputs(self) -> tuple[BufferSpec, ...]:
        return tuple(map(self._get_output, self.output_names))

    def _get_output(self, name: str) -> BufferSpec:
        field = self.fields[name].field
        return BufferSpec(name, "output", field.shape, field.dtype)

    @property
    def temporaries(self) -> tuple[BufferSpec, ...]:
        """The buffers that kernels write, and that are not part of a batch."""
        steps, outputs = (s for s in self.steps if isinstance(s, KernelStep)), set(self.outputs)
        return tuple(buffer for step in steps for buffer in step.outputs if buffer not in outputs)

    @property
    def is_weighted(self) -> bool:
        return self.cumulative_weights is not None

    @property
    def estimated_bottleneck(self) -> str:
        """What most of the kernels' time probably goes to."""
        stage = max(self.transform_plan.stages, key=lambda stage: stage.cost, default=None)
        return f"the transform {stage.transform_name}" if stage else "the batch size"

    @property
    def decoding_advice(self) -> str:
        """The option that would make decoding faster."""
        columns = list(filter(is_encoded, self.kernel_columns))
        once = "pass decode='once' if the pixels fit in memory"
        if any(not column.is_tiled for column in columns):
            return f"pack the set with save(path, max_size=512, quality=90), or {once}"
        return f"pack it with a smaller max_size, or {once}"

    @functools.cached_property
    def kernel_columns(self) -> list[BaseColumn]:
        """The columns that kernels read."""
        return list(dict.fromkeys(plan.column for plan in self.fields.values() if plan.encoding))

    def _is_decoded(self, column: BaseColumn) -> bool:
        is_ragged_image = column.field.kind is FieldKind.IMAGE and column.field.is_ragged
        return is_encoded(column) or (self.is_staged and is_ragged_image)

    @functools.cached_property
    def decode_steps(self) -> list[DecodeStep]:
        views: dict[BaseColumn, list[FieldPlan]] = {}
        for plan in self.fields.values():
            if self._is_decoded(plan.column):
                views.setdefault(plan.column, []).append(plan)
        return [
            DecodeStep(column, tuple(plans), BufferSpec(str(index), "descriptors", (7,), I64))
            for index, (column, plans) in enumerate(views.items())
        ]

    def check_sizes(self) -> None:
        """Raise `ValueError` if the images of a batch would differ in size."""
        for name, plan in self.fields.items():
            if plan.field.is_ragged:
                raise create_size_error(name, "transforms")

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        steps = list[Step]()
        self.check_sizes()
        if (self.device.is_host or self.is_staged) and hasattr(mmap, "MADV_WILLNEED"):
            steps += [
                ReadStep(column)
                for column in self.kernel_columns
                if not column.field.is_ragged
                and any(s.map_reference for s in column.segments)
                and not self._is_decoded(column)
            ]
        steps += self.decode_steps
        sources = {n: _Source(p.column, p.encoding) for n, p in self.fields.items() if p.encoding}
        steps += self._stage_sources(sources) if self.is_staged else []
        descriptors = {step.column: step.descriptors for step in self.decode_steps}
        for name, (_, encoding) in sources.items():
            if buffer := descriptors.get(self.fields[name].column):
                sources[name] = _Source(buffer, encoding)
        for calls in itertools.zip_longest(*self._build_call_sequences(sources)):
            steps += _group_calls(list(filter(None, calls)), self.device)
        return *steps, *self.python_steps

    @property
    def python_steps(self) -> list[PythonStep]:
        return [PythonStep(t) for t in self.transforms if isinstance(t, Apply)]

    def _stage_sources(self, sources: dict[str, "_Source"]) -> list[Step]:
        """Return steps that copy each chunk's rows to the device, and redirect `sources` there."""
        host_sources, buffers = dict[str, _Source](), dict[str, BufferSpec]()
        first_names: dict[BaseColumn, str] = {}
        for name, (_, encoding) in sources.items():
            if self._is_decoded(column := self.fields[name].column):
                continue
            if column.field.is_ragged or not encoding.source_bytes:  # The host computes them.
                size = encoding.element_count * encoding.output_dtype.itemsize
                host_sources[name], encoding = sources[name], _create_copy(encoding)
            elif (first_name := first_names.setdefault(column, name)) != name:  # Another view.
                sources[name] = _Source(buffers[first_name], encoding)
                continue
            else:  # Rows are transferred as stored, which is usually smallest.
                size = column.field.byte_count
                host_sources[name] = _Source(column, Convert(U8, U8, size))
            buffers[name] = BufferSpec(name, "staging", (size,), U8)
            sources[name] = _Source(buffers[name], encoding)
        calls = list(self._build_gather_calls(host_sources, buffers.__getitem__))
        copy_step = CopyStep(tuple(buffers.values()), self.device)
        return [*_group_calls(calls, CPU), copy_step] if calls else []

    def _build_call_sequences(self, sources: Mapping[str, "_Source"]) -> list[list[KernelCall]]:
        """Return independent sequences of calls, each of which must run in order."""
        remaining, sequences = dict(sources), []
        for name, plan in self.fields.items():
            if plan.image_spec:
                names = [name, *(n for n in remaining if self.fields[n].follows_image)]
                group = {n: remaining.pop(n) for n in names}
                sequences.append(list(self._build_image_calls(plan.image_spec, group)))
        return sequences + [
            [call] for call in self._build_gather_calls(remaining, self._get_output)
        ]

    def _build_gather_calls(
        self, sources: Mapping[str, "_Source"], get_output: Callable[[str], BufferSpec]
    ) -> Iterator[KernelCall]:
        for start in range(0, len(sources), _MAX_GATHERED_FIELDS):
            names = list(sources)[start : start + _MAX_GATHERED_FIELDS]
            inputs, encodings = zip(*(sources[name] for name in names), strict=True)
            kernel = GatherKernel(encodings, self.is_weighted)
            yield KernelCall(kernel, inputs, tuple(map(get_output, names)))

    def _build_image_calls(
        self, image_spec: ImageKernelSpec, sources: Mapping[str, "_Source"]
    ) -> Iterator[KernelCall]:
        """Yield a call for each materialized image of the first source. The others follow it."""
        (image_name, *names), outputs = sources, tuple(map(self._get_output, sources))
        inputs: tuple[Input, ...] = tuple(source.input for source in sources.values())
        row_fields = tuple((self.fields[n].field.kind, sources[n].encoding) for n in names)
        parameters = self.fields[image_name].runtime_parameters
        if isinstance(inputs[0], BufferSpec) and image_spec.storage is ImageStorage.RAGGED:
            image_spec = image_spec._replace(storage=ImageStorage.REGIONS)
        specs = split_kernel_spec(image_spec, self.device.has_workspace)
        for index, spec in enumerate(specs, 1):
            role, buffers = f"launch {index}", outputs
            if index < len(specs):
                image = BufferSpec(image_name, role, spec.output_shape, spec.output_dtype)
                buffers = image, *(output._replace(role=role) for output in outputs[1:])
            kernel = ImageKernel(spec, row_fields, self.is_weighted)
            yield KernelCall(kernel, inputs, buffers, parameters)
            inputs, row_fields = buffers, tuple((k, _create_copy(e)) for k, e in row_fields)


def create_size_error(field_name: str, option_name: str) -> ValueError:
    return DataError(
        f"the samples of {field_name!r} differ in size, so {option_name} must end at one: add "
        "RandomResizedCrop(224), CenterCrop(224) or Resize((height, width)), or pass size= to load"
    )


def is_encoded(column: BaseColumn) -> TypeGuard["EncodedColumn"]:
    """Return whether this is an `EncodedColumn`, without importing the decoders."""
    return not isinstance(column, Column | IndirectColumn)


class _Source(NamedTuple):
    input: Input
    encoding: Encoding


def _create_copy(encoding: Encoding) -> Convert:
    return Convert(encoding.output_dtype, encoding.output_dtype, encoding.element_count)


def _group_calls(calls: Sequence[KernelCall], device: Device) -> list[KernelStep]:
    """Return as few launches as the limit on parameters allows."""
    groups: list[list[KernelCall]] = []
    for call in calls:
        if groups and sum(len(c.kernel.parameters) for c in [*groups[-1], call]) <= MAX_PARAMETERS:
            groups[-1].append(call)
        else:
            groups.append([call])
    return [KernelStep(tuple(group), device) for group in groups]
