"""Plans for image fields."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.images import check_fits_uint8, check_layout, get_pixel_scale
from datapipe.core.schema import BOOL, F32, F64, U8, Field, FieldKind
from datapipe.kernels.gather import Convert
from datapipe.pipeline.batch_plan import FieldPlan, create_size_error, is_encoded
from datapipe.pipeline.options import ResolvedOptions
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.kernel_spec import ImageStorage
from datapipe.transforms.planner import TransformPlan, build_transform_plan, create_kernel_spec
from datapipe.transforms.user_functions import Apply
from datapipe.transforms.views import View, iterate_views


def create_placeholder(table: SampleTable, options: ResolvedOptions) -> Column:
    settings = [
        *(repr(t) for t in options.transforms if not _is_independent_of_images(t)),
        *[f"dtype='{options.dtype}'"] * (options.dtype != F32),
        *["layout='NCHW'"] * (options.layout == "NCHW"),
        *["reshape=True"] * options.reshape,
    ]
    if settings:
        raise ValueError(
            f"{settings[0]} applies to images, and there is no image field: "
            "wrap the images in Image(), or change other fields with Apply(fn)"
        )
    row_count = next(iter(table.columns.values())).row_count
    return Column(np.broadcast_to(np.zeros(1, np.uint8), (row_count, 1)), FieldKind.IMAGE)


def _is_independent_of_images(transform: Transform) -> bool:
    is_row_transform = transform.produces_soft_labels and not transform.is_spatial
    return is_row_transform or isinstance(transform, Apply)


def plan_views(
    table: SampleTable, name: str, column: BaseColumn, options: ResolvedOptions
) -> list[FieldPlan]:
    """Return the plan for each view of a `MultiView`, or else for the image itself."""
    if options.eval_transforms is not None:
        evaluated = _apply_common_size(column, options.eval_transforms, options)
        if not _gives_one_size(evaluated, options.eval_transforms, options):
            raise create_size_error(name, "eval_transforms")
    column = _apply_common_size(column, options.transforms, options)
    if options.dtype == U8 and column.field.dtype not in (U8, BOOL):
        check_fits_uint8(table, name)
    views = [
        _plan_view(table, name, column, view, options) for view in iterate_views(options.transforms)
    ]
    mixing = [t for t in options.transforms if t.mixes_samples and t.is_spatial]
    sizes = {
        tuple(stage.input_size for stage in view.transform_plan.stages if stage.mixes_samples)
        for view in views
        if view.transform_plan
    }
    if mixing and len(sizes) > 1:
        raise ValueError(f"{mixing[0]!r} gives all views one label, so they must have one size")
    return views


def _gives_one_size(
    column: BaseColumn, transforms: Sequence[Transform], options: ResolvedOptions
) -> bool:
    plans = (_plan_transforms(column, view, options) for view in iterate_views(transforms))
    return all(plan.output_spec.has_fixed_size for plan in plans)


def _apply_common_size(
    column: BaseColumn, transforms: Sequence[Transform], options: ResolvedOptions
) -> BaseColumn:
    """Require the size that a sample of the files had, if the transforms need one size."""
    if not (is_encoded(column) and column.field.is_ragged and column.options.common_size):
        return column
    with contextlib.suppress(ValueError):  # A transform may reject run-time sizes.
        if _gives_one_size(column, transforms, options):
            return column
    return column.replace_options(requires_common_size=True)


def omit_unreadable_samples(table: SampleTable) -> SampleTable:
    """Return the table without the samples whose encoded images on_error="skip" rejects."""
    for column in filter(is_encoded, table.columns.values()):
        if column.options.on_error == "skip":
            rows = table.get_row_indices(np.arange(table.sample_count))
            indices = np.flatnonzero(~np.isin(rows, column.find_unreadable_rows(rows)))
            if not len(indices):
                raise DataError(f"no image can be read: {next(iter(column.skipped.items()))}")
            table = table if len(indices) == len(rows) else table.select_samples(indices)
    return table


def _plan_view(
    table: SampleTable, name: str, column: BaseColumn, view: View, options: ResolvedOptions
) -> FieldPlan:
    field, plan = column.field, _plan_transforms(column, view, options)
    scale = 1.0 if options.dtype == U8 else get_pixel_scale(field.dtype)
    is_dense = not (field.is_ragged or is_encoded(column))
    has_sizes = isinstance(column, IndirectColumn) and field.is_ragged  # Files' are unknown yet.
    if has_sizes and (invalid := plan.find_invalid_size(read_image_sizes(table, name))):
        raise DataError(f"image {invalid[0]} cannot be used: {invalid[1]}")
    storage = ImageStorage.DENSE if is_dense else ImageStorage.RAGGED
    return FieldPlan(
        column,
        _get_output_field(field, plan.output_spec, options),
        Convert(field.dtype, options.dtype, field.element_count if is_dense else 0, scale),
        create_kernel_spec(
            view.assign_rng_paths(plan), field.dtype, scale, options.layout == "NCHW", storage
        ),
        plan,
        view_index=view.view_index,
    )


def defer_decoding(table: SampleTable) -> SampleTable:
    """Return the table for reading a few samples, which must not decode all the others."""
    return table._replace(
        columns={
            name: column.replace_options(decode_mode="per_batch") if is_encoded(column) else column
            for name, column in table.columns.items()
        }
    )


def read_image_sizes(
    table: SampleTable, name: str, samples: slice = slice(None)
) -> NDArray[np.int64]:
    """Return the (height, width) of each stored image."""
    column = table.get_column(name)
    if len(shape := column.field.shape) not in (2, 3):
        raise ValueError(f"images have a size if their shape is (H, W) or (H, W, C), got {shape}")
    rows = table.get_row_indices(np.arange(table.sample_count)[samples])
    if is_encoded(column):
        return column.read_sizes(rows)
    if isinstance(column, IndirectColumn) and column.field.is_ragged:
        return np.asarray(column.sizes[rows])
    return np.tile(np.array(shape[:2], np.int64), (len(rows), 1))


def _plan_transforms(images: BaseColumn, view: View, options: ResolvedOptions) -> TransformPlan:
    field, output_dtype, transforms = images.field, options.dtype, view.transforms
    is_image = len(field.shape) in (2, 3)
    if options.layout == "NCHW":
        check_layout(field, "layout='NCHW'")
        if not is_image:
            raise ValueError(
                f"layout='NCHW' requires images of shape (H, W) or (H, W, C), got {field.shape}"
            )
    for transform in transforms:
        if transform.depends_on_layout:
            check_layout(field, type(transform).__name__)
    # Through float32, a wider value would be rounded twice on its way to 16 bits.
    is_wide = output_dtype == F64 or (
        output_dtype.itemsize == 2 and not np.can_cast(field.dtype, F32)
    )
    max_value = 255.0 if output_dtype == U8 else 1.0
    is_scaled = get_pixel_scale(field.dtype) != 1
    is_range_required = any(transform.requires_value_range for transform in transforms)
    is_in_range = (
        is_scaled
        or not is_range_required
        or all(0 <= s.values.min() <= s.values.max() <= max_value for s in images.segments)
    )
    height, width, channel_count = (
        (*field.shape, 1)[:3] if is_image else (1, field.element_count, 1)
    )
    spec = ImageSpec(
        height,
        width,
        channel_count,
        F64 if is_wide else F32,
        output_dtype,
        max_value if is_in_range else None,
        is_scaled or is_range_required,
    )
    return build_transform_plan(transforms, spec, field.shape)


def _get_output_field(field: Field, spec: ImageSpec, options: ResolvedOptions) -> Field:
    shape = field.shape
    if len(shape) in (2, 3):
        shape = spec[:2] if len(shape) == 2 and spec.channel_count == 1 else spec[:3]
    if options.layout == "NCHW":
        shape = spec.channel_count, spec.height, spec.width
    return Field(
        FieldKind.IMAGE,
        options.dtype,
        (math.prod(shape),) if options.reshape and spec.has_fixed_size else shape,
    )
