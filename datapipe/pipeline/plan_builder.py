"""Applying a data set's options to its columns, which gives a `BatchPlan` or an error."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.formatting import truncate_text
from datapipe.core.images import has_image_extent
from datapipe.core.labels import find_class_indices
from datapipe.core.schema import Field, FieldKind, format_field, is_float
from datapipe.pipeline.batch_plan import BatchPlan, FieldPlan
from datapipe.pipeline.image_fields import (
    create_placeholder,
    plan_views,
    read_image_sizes,
)
from datapipe.pipeline.options import ResolvedOptions
from datapipe.pipeline.row_fields import plan_array, plan_class_labels, plan_index, plan_length
from datapipe.pipeline.sampling import compute_cumulative_weights
from datapipe.transforms.base import Transform
from datapipe.transforms.planner import TransformPlan
from datapipe.transforms.views import join_evaluation_transforms

MAX_FIELDS = 4096
_MAX_TRANSFORMED_FIELDS = 128  # One kernel computes them all.
_LENGTH_SUFFIX = "_length"
_PLACEHOLDER_NAME = ""  # Of a one-pixel image, for the kernel that transforms a table's rows.


def build_batch_plan(table: SampleTable, options: ResolvedOptions) -> BatchPlan:
    """Return the plan for the fields that `options.fields` names, or else the default ones."""
    output_names = _get_output_names(table, options.fields)
    if "index" in output_names and not _is_stored(table, "index"):
        table = table.apply_selection()
    label_name = table.find_name(FieldKind.CLASS_LABEL)
    # A recipe is validated, and the classes are known, also if batches omit those fields.
    main_names = filter(None, [table.find_name(FieldKind.IMAGE), label_name])
    fields, image_columns = dict[str, FieldPlan](), dict[str, BaseColumn]()
    for name in dict.fromkeys([*main_names, *output_names]):
        if _is_stored(table, name) and table.get_column(name).field.kind is FieldKind.IMAGE:
            image_columns[name] = table.get_column(name)
        else:
            with _name_field_in_errors(name):
                fields[name] = _plan_row_field(table, name, name == label_name, options)
    label = fields.get(label_name) if label_name else None
    if label_name and label:
        table = table._replace(columns={**table.columns, label_name: label.column})

    if not image_columns:
        image_columns[_PLACEHOLDER_NAME] = create_placeholder(table, options)
    _check_soft_targets(list(fields.values()), options.transforms)
    views: dict[str, list[FieldPlan]] = {}
    for name, column in image_columns.items():
        with _name_field_in_errors(name):
            views[name] = plan_views(table, name, column, options)
    transform_plans = {
        name: [view.transform_plan for view in plans if view.transform_plan]
        for name, plans in views.items()
    }
    first_name, first_plans = next(iter(transform_plans.items()))
    for index in range(len(first_plans)):
        _check_shared_parameters(table, {n: plans[index] for n, plans in transform_plans.items()})
    transform_plan, has_views = first_plans[0], views[first_name][0].view_index is not None

    fields = {name: plan for name, plan in fields.items() if name in output_names}
    changed_kinds = {kind for stage in transform_plan.stages for kind, _ in stage.emitters}
    changed_names = [name for name, plan in fields.items() if _is_changed(plan, changed_kinds)]
    for name, plan in fields.items():
        with _name_field_in_errors(name):
            for view_plan in first_plans:
                _check_not_mask(plan, image_columns[first_name].field, view_plan)
            _check_mixable(plan, transform_plan, name in changed_names)
    if len(changed_names) > _MAX_TRANSFORMED_FIELDS:
        raise ValueError(
            f"transforms may change at most {_MAX_TRANSFORMED_FIELDS} fields, "
            f"got {len(changed_names)}: stack them in one Array"
        )
    # Labels share the image's kernel in any case, which saves computing the order again.
    for name, plan in fields.items():
        if name in changed_names or (name == label_name and plan.field.class_count):
            fields[name] = plan._replace(follows_image=True)
    batch_items: dict[str, str | tuple[str, ...]] = {name: name for name in output_names}
    images: dict[str, FieldPlan] = {}
    for name, plans in views.items():
        view_names = tuple(f"{name}[{index}]" for index in range(len(plans)))
        if name in output_names and has_views:
            if taken_names := fields.keys() & view_names:
                raise DataError(f"field {min(taken_names)!r} must be renamed: a view has that name")
            batch_items[name] = view_names
            images.update(zip(view_names, plans, strict=True))
        elif name in output_names or (name == first_name and changed_names):
            images[name] = plans[0]

    batch_type = tuple if options.fields or len(output_names) > 1 else None
    batch_plan = BatchPlan(
        table,
        {**images, **fields},
        batch_items,
        dict if table.has_dict_batches and not options.fields else batch_type,
        label and label.field,
        options.transforms,
        join_evaluation_transforms(first_plans)
        if has_views
        else transform_plan.evaluation_transforms,
        transform_plan,
        _build_weights(table, options),
        options.device,
        substitutes_rows=not options.is_evaluation,
    )
    if options.transforms:  # Without any, a later `with_options` may add them.
        batch_plan.check_sizes()
    return batch_plan


def find_table_classes(table: SampleTable, one_hot: bool) -> NDArray[np.int64] | None:
    """Return the class of each sample, or None if the table has no class labels."""
    name = table.find_name(FieldKind.CLASS_LABEL)
    if name is None or table.columns[name].field.kind is not FieldKind.CLASS_LABEL:
        return None
    return find_class_indices(table.read_samples(name), one_hot)


def _build_weights(table: SampleTable, options: ResolvedOptions) -> Column | None:
    if (weights := options.weights) is None:
        return None
    class_indices = find_table_classes(table, options.one_hot) if isinstance(weights, str) else None
    return compute_cumulative_weights(weights, table.sample_count, class_indices)


@contextmanager
def _name_field_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if name in ("image", "label", _PLACEHOLDER_NAME) or repr(name) in str(error):
            raise
        error_type = DataError if isinstance(error, DataError) else ValueError
        raise error_type(f"field {name!r}: {error}") from None


# Selecting fields.


def _is_stored(table: SampleTable, name: str) -> bool:
    return name in table.columns or name in table.optional_columns


def _get_output_names(table: SampleTable, names: tuple[str, ...] | None) -> tuple[str, ...]:
    default_names, derived_names = [], ["index"]
    for name, field in table.schema.items():
        default_names.append(name)
        if field.kind is FieldKind.ARRAY and field.is_ragged:
            if (length_name := name + _LENGTH_SUFFIX) in table.columns:
                raise DataError(
                    f"field {length_name!r} must be renamed: {name!r} is ragged, "
                    "and that name holds its lengths"
                )
            (default_names if table.has_dict_batches else derived_names).append(length_name)
    for name in names or ():
        stored_name = name if _is_stored(table, name) else name.removesuffix(_LENGTH_SUFFIX)
        if name != "index" and not _is_stored(table, stored_name):
            known = list(dict.fromkeys([*default_names, *derived_names, *table.optional_columns]))
            listed = dict.fromkeys([*difflib.get_close_matches(name, known), *known])
            cause = "the samples are not files" if name == "path" else "it is unknown"
            raise DataError(
                f"fields names {name!r}, but {cause}. "
                f"The fields are {truncate_text(', '.join(map(repr, listed)), 400)}"
            )
    if len(output_names := names or tuple(default_names)) > MAX_FIELDS:
        raise ValueError(
            f"a batch may have at most {MAX_FIELDS:,} fields, got {len(output_names):,}: "
            "stack them in one Array"
        )
    return output_names


def _plan_row_field(
    table: SampleTable, name: str, is_main_label: bool, options: ResolvedOptions
) -> FieldPlan:
    if not _is_stored(table, name):
        if name == "index":
            return plan_index(table.sample_count, options)
        return plan_length(table.get_column(name.removesuffix(_LENGTH_SUFFIX)), options)
    column = table.get_column(name)
    if column.field.kind is FieldKind.CLASS_LABEL:
        if not is_main_label:
            options = options._replace(num_classes=None, class_names=None)
        return plan_class_labels(column, table.row_indices, options)
    if column.field.kind is FieldKind.TEXT:
        return FieldPlan(column, column.field, None)
    return plan_array(column, options)


# Fields that transforms change.


def _is_blendable_array(plan: FieldPlan) -> bool:
    field = plan.column.field
    return field.kind is FieldKind.ARRAY and is_float(field.dtype) and not field.is_ragged


def _is_changed(plan: FieldPlan, changed_kinds: set[FieldKind]) -> bool:
    is_supported = plan.field.kind is FieldKind.CLASS_LABEL or _is_blendable_array(plan)
    return is_supported and plan.field.kind in changed_kinds


def _check_soft_targets(fields: Sequence[FieldPlan], transforms: Sequence[Transform]) -> None:
    has_classes = any(plan.field.class_count for plan in fields)
    for transform in transforms:
        has_targets = has_classes or (
            transform.mixes_samples and any(map(_is_blendable_array, fields))
        )
        if transform.produces_soft_labels and not has_targets:
            alternative = ", or a float Array" * transform.mixes_samples
            raise ValueError(f"{transform!r} requires class labels{alternative}")


def _check_mixable(plan: FieldPlan, transform_plan: TransformPlan, is_changed: bool) -> None:
    mixing = next((t for t in transform_plan.transforms if t.mixes_samples), None)
    if mixing and not is_changed and plan.field.kind is not FieldKind.CLASS_LABEL:
        raise ValueError(
            f"{mixing!r} mixes two samples, which has no meaning for "
            f"{format_field(plan.column.field)}: omit the field with fields=(...)"
        )


def _check_not_mask(plan: FieldPlan, image_field: Field, transform_plan: TransformPlan) -> None:
    """Raise `DataError` if a field is a mask that the transforms would not move with its image."""
    field = plan.field
    if len(image_field.shape) not in (2, 3) or field.shape in ((), (field.class_count,)):
        return
    is_array = field.kind is FieldKind.ARRAY
    if is_array and (plan.column.field.ignores_geometry or len(field.shape) < 2):
        return
    is_resized = transform_plan.output_spec[:2] != image_field.shape[:2]
    geometric = [
        t
        for t in transform_plan.transforms
        if t.moves_pixels or (t.is_spatial and (is_resized or t.mixes_samples))
    ]
    # No array of one shape can cover images whose sizes differ.
    if geometric and not image_field.is_ragged and has_image_extent(field.shape, image_field.shape):
        raise DataError(
            f"{geometric[0]!r} moves the pixels of images of shape {image_field.shape}, but not "
            f"those of their labels of shape {field.shape}: transform both in Apply(fn) instead, "
            "or wrap them in Image() to move them, or in Array() to leave them"
        )


def _check_shared_parameters(table: SampleTable, plans: dict[str, TransformPlan]) -> None:
    """Raise `ValueError` unless each random box or map is the same for all image fields."""

    def list_input_sizes(name: str) -> list[Any]:
        plan = plans[name]
        return [
            stage.input_size
            for stage in plan.stages
            if stage.sample_parameters and plan.transforms[stage.rng_path[0]].occludes_pixels
        ]

    first_name, *other_names = plans
    for name in other_names:
        first_sizes, sizes = map(list_input_sizes, (first_name, name))
        if (None, None) in sizes and sizes == first_sizes:
            first_sizes, sizes = (
                list(map(tuple, read_image_sizes(table, n).tolist())) for n in (first_name, name)
            )
        for expected, actual in zip(first_sizes, sizes, strict=False):
            if actual != expected:
                raise ValueError(
                    f"the image fields {first_name!r} and {name!r} share their random parameters, "
                    f"so they must have one size, got {expected} and {actual}: put Resize first"
                )
