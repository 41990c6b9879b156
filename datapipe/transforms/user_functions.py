"""Transforms that wrap a user's Python function: traced into the kernel, or called on batches."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datapipe.core.schema import FieldKind
from datapipe.core.validation import validate_boolean
from datapipe.kernels.convert import convert
from datapipe.kernels.language.values import Value
from datapipe.kernels.operations import Expression, Instruction, emit_expression
from datapipe.transforms.base import ImageSpec, Transform
from datapipe.transforms.stage import AccessPattern, LazyImage, Stage, StageContext

_NOT_ELEMENTWISE = "fn must be elementwise, with at most a constant for each channel"


class Map(Transform):
    """Compile an elementwise function into the kernel.

    Args:
        fn: Traced as `fuse` traces, when the recipe is set. It may use arrays with a value for
            each channel.
    """

    is_spatial = False

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise TypeError(f"Map's fn must be a function, got {fn!r}")
        self.fn = fn

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        from datapipe.arrays import layout
        from datapipe.arrays.graph import Buffer, Graph, walk_nodes
        from datapipe.arrays.tracer import TracedArray

        # Axes longer than 1, so that a reduction or a reshape changes the shape.
        channel_count = spec.channel_count
        graph, pixels = Graph(), np.empty((7, 11, channel_count), spec.compute_dtype)
        argument = TracedArray.from_buffer(graph, Buffer("pixels"), pixels)
        result = self.fn(argument)
        if not isinstance(result, TracedArray) or result.shape != argument.shape:
            raise ValueError(_NOT_ELEMENTWISE)
        indices = {node: index for index, node in enumerate(walk_nodes([result.node]))}
        instructions, parameters = [], list[float]()
        for node in indices:
            name, detail = node.name, node.detail
            if node is argument.node:
                name, detail = "pixel", None
            elif name == "load" and detail[0] in graph.constants:
                values, pattern = graph.constants[detail[0]].ravel(), detail[1]
                offsets = [
                    layout.compute_offset(pattern, n) // values.itemsize for n in range(pixels.size)
                ]
                if offsets != offsets[:channel_count] * (pixels.size // channel_count):
                    raise ValueError(_NOT_ELEMENTWISE)
                name, detail = "parameter", len(parameters)
                parameters += values[offsets[:channel_count]].tolist()
            elif name in ("load", "state"):
                raise ValueError(_NOT_ELEMENTWISE)
            operands = tuple(indices[operand] for operand in node.operands)
            instructions.append(Instruction(name, node.dtype, operands, detail))
        emitters, arguments = {FieldKind.IMAGE: _map_image}, (tuple(instructions),)
        return [
            Stage(AccessPattern.POINTWISE, emitters, None, arguments, parameters, cost=len(indices))
        ]


def _map_image(context: StageContext, image: LazyImage, expression: Expression) -> LazyImage:
    offsets = [instruction.detail for instruction in expression if instruction.name == "parameter"]
    parameters = {offset: context.load_channel_parameters(offset) for offset in offsets}

    def map_value(channel: int, value: Value) -> Value:
        def emit_leaf(leaf: Instruction, _: Sequence[Value]) -> Value:
            is_pixel = leaf.name == "pixel"
            return value if is_pixel else convert(parameters[leaf.detail][channel], leaf.dtype)

        result = emit_expression(expression, emit_leaf)[-1]
        return convert(result, context.compute_dtype).broadcast_lanes(value.lanes)

    return image.map_pixels(lambda pixel: [map_value(*pair) for pair in enumerate(pixel)])


class Apply(Transform):
    """Call a function on each finished batch, and return its result as the batch.

    Args:
        fn: Called with the batch's arrays if it requires two arguments, and else with the batch.
        random: Whether evaluation sets omit it, as they omit random transforms.
    """

    is_spatial = False

    def __init__(self, fn: Callable[..., Any], *, random: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"Apply's fn must be a function, got {fn!r}")
        self.fn = fn
        self.random = self.is_random = validate_boolean("Apply's random", random)
        try:
            inspect.signature(fn).bind(None)
            self._unpacks_batch = False
        except (TypeError, ValueError) as error:  # ValueError: it has no signature.
            self._unpacks_batch = isinstance(error, TypeError)

    def build_stages(self, spec: ImageSpec) -> Sequence[Stage]:
        return []

    def __call__(self, batch: Any) -> Any:
        is_unpacked = self._unpacks_batch and isinstance(batch, tuple)
        result = self.fn(*batch) if is_unpacked else self.fn(batch)
        if result is None:
            raise TypeError(f"{self!r} returned None: it must return the batch")
        return result
