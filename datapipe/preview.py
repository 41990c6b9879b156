"""A contact sheet of samples, as the model will receive them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from datapipe.core.columns import SampleTable
from datapipe.core.formatting import escape_control_characters
from datapipe.core.images import check_layout, get_pixel_scale
from datapipe.core.schema import Field, FieldKind
from datapipe.core.validation import to_host_array, validate_integer
from datapipe.pipeline.batch_plan import BatchPlan
from datapipe.pipeline.compiled_plan import CompiledPlan
from datapipe.pipeline.options import ResolvedOptions
from datapipe.pipeline.plan_builder import build_batch_plan
from datapipe.pipeline.runs import EpochSlice, Rows
from datapipe.transforms.base import Transform
from datapipe.transforms.color import Normalize
from datapipe.transforms.mixing import LabelSmoothing
from datapipe.transforms.resampling import Resize, ResizedCenterCrop
from datapipe.transforms.user_functions import Apply, Map
from datapipe.transforms.views import MultiView

GAP, LINE_HEIGHT = 8, 16  # In pixels.
MIN_TILE_SIDE, MAX_TILE_SIDE = 96, 256  # Of a tile's longer side.
_VIEW_GAP = 2
_MAX_SAMPLES, _MAX_CAPTION_LINES = 1024, 4
_BACKGROUND_COLOR, _TEXT_COLOR, _NOT_FINITE_COLOR = (240, 240, 240), (20, 20, 20), (255, 0, 255)
_RANGE_TOLERANCE = 0.02  # By how much 16-bit floats may exceed 0..1, once Normalize is undone.

Array: TypeAlias = NDArray[Any]
Caption: TypeAlias = list[tuple[str, str]]  # Lines: a name, which may be truncated, and a weight.


def render_contact_sheet(
    table: SampleTable, options: ResolvedOptions, count: int, column_count: int
) -> Image.Image:
    """Render the first `count` samples of the first shuffled epoch, computed as one batch."""
    count = min(validate_integer("count", count, 1, _MAX_SAMPLES), table.sample_count)
    column_count = min(validate_integer("columns", column_count, 1), count)
    image_name, label_name = map(table.find_name, (FieldKind.IMAGE, FieldKind.CLASS_LABEL))
    assert image_name is not None
    check_layout(field := table.schema[image_name], "preview()")
    if len(field.shape) not in (2, 3):
        raise ValueError(
            f"a preview requires images of shape (H, W) or (H, W, C), got {field.shape}: "
            "store them in that shape, and flatten them with reshape=True"
        )
    plan, transforms, notes = build_batch_plan(table, options), options.transforms, list[str]()
    # Only `Apply` depends on the framework and on the other fields.
    if not (any(isinstance(t, Apply) for t in transforms) and image_name in plan.batch_items):
        transforms = tuple(t for t in transforms if not isinstance(t, Apply))
        fields = list(filter(None, [image_name, label_name]))
        size = plan.transform_plan.output_spec[:2]
        if not plan.transform_plan.output_spec.has_fixed_size:
            transforms += (ResizedCenterCrop(MAX_TILE_SIDE // 2),)
            notes.append("central squares of images whose sizes differ")
        elif max(size) > MAX_TILE_SIDE and not any(isinstance(t, MultiView) for t in transforms):
            transforms += (Resize(_compute_tile_size(*size)),)
        options = options.replace_options(
            {"device": "cpu", "framework": None, "transforms": transforms, "fields": fields}
        )
        plan = build_batch_plan(table, options)

    arrays, views = _compute_first_batch(plan, options, count, image_name, notes), []
    for name in _list_outputs(plan, image_name):
        images, view_plan = arrays[name], plan.fields[name].transform_plan or plan.transform_plan
        height, width = view_plan.output_spec[:2]
        if options.layout == "NCHW":
            images = images.reshape(count, -1, height, width).transpose(0, 2, 3, 1)
        images = images.reshape(count, height, width, -1)
        views.append(_convert_to_rgb(images, field, view_plan.transforms, notes))
    captions: list[Caption] = [[]] * count
    if label_name in arrays:
        label_field = plan.output_schema[label_name]
        captions = [_create_caption(label, label_field, transforms) for label in arrays[label_name]]
    column_count = max(1, column_count // len(views))
    return _draw_sheet(views, captions, column_count, list(dict.fromkeys(notes)))


def _list_outputs(plan: BatchPlan, name: str) -> Sequence[str]:
    item = plan.batch_items[name]
    return [item] if isinstance(item, str) else item


def _compute_first_batch(
    plan: BatchPlan, options: ResolvedOptions, count: int, image_name: str, notes: list[str]
) -> dict[str, Array]:
    compiled = CompiledPlan(plan, options.seed, options.framework)
    with compiled.framework.use_stream():
        arrays = compiled.compute_rows(Rows(EpochSlice(is_shuffled=True), 0, count, count))
        copies = {  # Apply may write to them.
            name: to_host_array("batches", array).copy()
            for name, array in zip(plan.output_names, arrays, strict=True)
        }
        batch = compiled.run_python_steps(compiled.export_batch(arrays))
        if not isinstance(batch, Mapping):
            is_tuple = isinstance(batch, tuple | list) and not (
                plan.batch_type is None and isinstance(plan.batch_items[image_name], tuple)
            )
            batch = dict(zip(plan.batch_items, batch if is_tuple else [batch], strict=False))
        results = {}
        for name in plan.batch_items.keys() & batch:
            items = batch[name] if isinstance(batch[name], tuple | list) else [batch[name]]
            for output_name, result in zip(_list_outputs(plan, name), items, strict=False):
                if getattr(result, "shape", None) == copies[output_name].shape:
                    results[output_name] = to_host_array("batches", result)
    if all(name in results for name in _list_outputs(plan, image_name)):
        return copies | results
    notes.append("before Apply, whose result has another form")
    return copies


def _convert_to_rgb(
    images: Array, field: Field, transforms: Sequence[Transform], notes: list[str]
) -> Array:
    """Return RGB bytes, with each Normalize undone. A fill of 0 after one shows as the mean."""
    channel_count = images.shape[3]
    if channel_count not in (1, 3):
        shown = "0, 1" if channel_count == 2 else "0, 1, 2"
        notes.append(f"channels {shown} of {channel_count} as colors")
    values = images[..., :3].astype(np.float64)
    with np.errstate(all="ignore"):
        values /= 255 if images.dtype == np.uint8 else 1
        for transform in reversed(transforms):
            if isinstance(transform, Normalize):
                values = values * transform.std[:3] + transform.mean[:3]
        is_finite = np.isfinite(values)
        low, high = (f(values[is_finite]) if is_finite.any() else 0 for f in (np.min, np.max))
        # If the range is known, only a fill can lie outside it, and must not dim the other pixels.
        has_function = any(isinstance(transform, Map | Apply) for transform in transforms)
        is_range_known = get_pixel_scale(field.dtype) != 1 and not has_function
        if not is_range_known and (low < -_RANGE_TOLERANCE or high > 1 + _RANGE_TOLERANCE):
            low, high = (low, high) if low < high else (min(low, 0), max(high, 0))
            notes.append(f"black is {low:.4g}, white is {high:.4g}")
            values = (values - low) / (high - low)
        levels = np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8)
    colors = np.zeros((*levels.shape[:3], 3), np.uint8)
    colors[..., : 2 if channel_count == 2 else 3] = levels
    if not is_finite.all():
        notes.append("magenta is NaN or infinite")
        colors[~is_finite.all(axis=3)] = _NOT_FINITE_COLOR
    return colors


def _create_caption(label: Array, field: Field, transforms: Sequence[Transform]) -> Caption:
    names = field.class_names or ()

    def format_label(value: float) -> str:
        if value % 1 == 0 and 0 <= value < len(names):
            return names[int(value)]
        return str(value) if isinstance(value, int) else f"{value:.4g}"

    if label.size == 1 and (label.ndim == 0 or field.class_count != 1):
        return [(format_label(label.item()), "")]
    if label.shape != (field.class_count,):
        text = " ".join(f"{value:.3g}" for value in label.ravel()[:16].tolist())
        return [(text, "")] if label.ndim == 1 else []
    weights = label.astype(np.float64)
    unsmoothed = math.prod(1 - t.eps for t in transforms if isinstance(t, LabelSmoothing))
    threshold = (1 - unsmoothed) / len(weights) + 0.005  # Smoothing gives every class a weight.
    return [
        (format_label(index), "" if round(weights[index], 2) == 1 else f" {weights[index]:.0%}")
        for index in np.argsort(-weights, kind="stable")[:_MAX_CAPTION_LINES].tolist()
        if weights[index] > threshold
    ]


def _compute_tile_size(height: int, width: int) -> tuple[int, int]:
    """Return the size, enlarged only by an integer factor, so that pixels stay sharp."""
    longer_side = max(height, width)
    factor = (
        MAX_TILE_SIDE / longer_side
        if longer_side > MAX_TILE_SIDE
        else math.ceil(MIN_TILE_SIDE / longer_side)
    )
    return max(1, round(height * factor)), max(1, round(width * factor))


def _draw_tile(views: Sequence[Array]) -> Image.Image:
    """Return one sample's views side by side, at one scale."""
    largest = max(views, key=lambda view: max(view.shape[:2])).shape[:2]
    tile_size = _compute_tile_size(*largest)
    factor = max(tile_size) / max(largest)
    resample = Image.Resampling.NEAREST if factor >= 1 else Image.Resampling.BILINEAR
    sizes = [[max(1, round(side * factor)) for side in view.shape[1::-1]] for view in views]
    lefts = np.cumsum([0, *(width + _VIEW_GAP for width, _ in sizes)]).tolist()
    size = lefts[-1] - _VIEW_GAP, max(height for _, height in sizes)
    tile = Image.new("RGB", size, _BACKGROUND_COLOR)
    for view, (width, height), left in zip(views, sizes, lefts, strict=False):
        tile.paste(Image.fromarray(view).resize((width, height), resample), (left, 0))
    return tile


def _draw_sheet(
    views: Sequence[Array], captions: Sequence[Caption], column_count: int, notes: Sequence[str]
) -> Image.Image:
    font, tiles = _load_font(), list(map(_draw_tile, zip(*views, strict=True)))
    width, height = tiles[0].size
    cell_width = max(width, MIN_TILE_SIDE)
    x_step, y_step = cell_width + GAP, height + LINE_HEIGHT * max(map(len, captions)) + GAP
    notes_top = GAP + y_step * math.ceil(len(tiles) / column_count)
    content_width = max(
        [x_step * column_count - GAP, *(math.ceil(font.getlength(note)) for note in notes)]
    )
    sheet = Image.new(
        "RGB",
        (content_width + 2 * GAP, notes_top + (LINE_HEIGHT + GAP // 2) * len(notes)),
        _BACKGROUND_COLOR,
    )
    draw = ImageDraw.Draw(sheet)
    for index, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        left, top = GAP + x_step * (index % column_count), GAP + y_step * (index // column_count)
        sheet.paste(tile, (left + (cell_width - width) // 2, top))
        for line, (name, weight) in enumerate(caption):
            anchor = left + cell_width // 2, top + height + LINE_HEIGHT * line + 2
            draw.text(
                anchor, _fit_text(name, weight, font, cell_width), _TEXT_COLOR, font, anchor="ma"
            )
    for line, note in enumerate(notes):
        draw.text((GAP, notes_top + LINE_HEIGHT * line), note, _TEXT_COLOR, font)
    return sheet


def _load_font() -> Any:
    for name in "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf":
        try:
            return ImageFont.truetype(name, 12)
        except OSError:
            continue
    return ImageFont.load_default(12)  # It has little beyond ASCII.


def _fit_text(name: str, weight: str, font: Any, width: int) -> str:
    """Truncate `name`, and escape the characters that the font lacks."""
    missing_glyph = bytes(font.getmask("\uffff"))
    name = "".join(
        c if c.isascii() or bytes(font.getmask(c)) != missing_glyph else ascii(c)[1:-1]
        for c in escape_control_characters(name[:width])
    )
    text = name + weight
    while name and font.getlength(text) > width:
        name = name[:-1]
        text = f"{name}...{weight}"
    return text
