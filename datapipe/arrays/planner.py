"""Groups a graph's results into as few passes as possible, and lowers the passes to kernels."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datapipe.arrays import layout
from datapipe.arrays.graph import Buffer, Graph, Node, Reduction, collect_boundaries, walk_nodes
from datapipe.arrays.layout import Layout
from datapipe.core.schema import U8, DType
from datapipe.devices.device import Device
from datapipe.kernels.kernel import IterationSpace
from datapipe.kernels.language.control import PointerTo
from datapipe.kernels.map_reduce import REDUCERS, MapReduceKernel
from datapipe.kernels.operations import Instruction


@dataclass(eq=False)
class Pass:
    """One traversal of `size` elements. Every node in it has that size."""

    size: int
    pattern: Layout | None = None
    reductions: list[Reduction] = field(default_factory=list)
    element_stores: dict[Buffer, Node] = field(default_factory=dict)  # Stored for each element.
    output_stores: dict[Buffer, Node] = field(default_factory=dict)  # Stored for each output.

    def get_inputs(self) -> list[Node]:
        return [*self.element_stores.values(), *(n for r in self.reductions for n in r.inputs)]

    def get_boundaries(self) -> frozenset[int]:
        return collect_boundaries(self.pattern, [*self.get_inputs(), *self.output_stores.values()])


def plan_passes(graph: Graph, results: Iterable[Buffer]) -> list[Pass]:
    planner = _Planner(graph)
    for buffer in results:
        planner.schedule_buffer(buffer)
    return planner.passes


def _find_loaded_buffers(nodes: Iterable[Node]) -> list[Buffer]:
    return [node.detail[0] for node in walk_nodes(nodes) if node.name == "load"]


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.passes: list[Pass] = []
        self._graph = graph
        self._pass_indices: dict[Buffer | Reduction, int] = {}

    def schedule_buffer(self, buffer: Buffer) -> int:
        """Return the index of the pass that writes `buffer`, or -1 for an input."""
        if buffer.node is None:
            return -1
        if buffer not in self._pass_indices:
            self._pass_indices[buffer] = self._schedule_node(buffer, buffer.node)
        return self._pass_indices[buffer]

    def _schedule_node(self, buffer: Buffer, node: Node) -> int:
        first_pass = self._schedule_inputs([node])
        states = [leaf for leaf in walk_nodes([node]) if leaf.name == "state"]
        last_pass = max((self._schedule_reduction(state.detail[0]) for state in states), default=-1)
        if last_pass >= first_pass and self._try_fuse_epilogue(last_pass, buffer, node):
            return last_pass
        node = self._materialize_states(node, buffer.size, except_pass=-1)
        pass_index = self._select_pass([node], buffer.size, None)
        self.passes[pass_index].element_stores[buffer] = node
        return pass_index

    def _try_fuse_epilogue(self, pass_index: int, buffer: Buffer, node: Node) -> bool:
        """Fuse `node` after the reductions of a pass, and return whether its axes allow that."""
        target_pass = self.passes[pass_index]
        pattern = target_pass.pattern or ()
        if not layout.are_nested(node.boundaries | layout.get_broadcast_boundaries(pattern)):
            return False
        node = self._materialize_states(node, buffer.size, pass_index)
        node = self._graph.broadcast_node(node, pattern)
        if not layout.are_nested(target_pass.get_boundaries() | node.boundaries):
            return False
        self._schedule_inputs([node])
        target_pass.output_stores[buffer] = node
        return True

    def _materialize_states(self, node: Node, size: int, except_pass: int) -> Node:
        """Replace each state leaf with a load, unless `except_pass` computes it."""

        def replace_leaf(leaf: Node) -> Node:
            is_external = leaf.name == "state" and self._pass_indices[leaf.detail[0]] != except_pass
            return self._graph.materialize_node(leaf, size) if is_external else leaf

        return self._graph.replace_leaves(node, replace_leaf)

    def _schedule_reduction(self, reduction: Reduction) -> int:
        if reduction not in self._pass_indices:
            size = math.prod(length for length, _ in reduction.pattern)
            pass_index = self._select_pass(reduction.inputs, size, reduction.pattern)
            self._pass_indices[reduction] = pass_index
            self.passes[pass_index].pattern = reduction.pattern
            self.passes[pass_index].reductions.append(reduction)
        return self._pass_indices[reduction]

    def _schedule_inputs(self, nodes: Sequence[Node]) -> int:
        """Schedule the buffers that `nodes` read, and return the first pass that can read them."""
        return 1 + max(map(self.schedule_buffer, _find_loaded_buffers(nodes)), default=-1)

    def _select_pass(self, nodes: Sequence[Node], size: int, pattern: Layout | None) -> int:
        """Return a compatible pass that reads one of the same buffers, or else a new pass."""
        boundaries, buffers = collect_boundaries(pattern, nodes), _find_loaded_buffers(nodes)
        for pass_index in range(self._schedule_inputs(nodes), len(self.passes)):
            candidate = self.passes[pass_index]
            if (
                candidate.size == size
                and (None in (pattern, candidate.pattern) or pattern == candidate.pattern)
                and layout.are_nested(boundaries | candidate.get_boundaries())
                and not set(buffers).isdisjoint(_find_loaded_buffers(candidate.get_inputs()))
            ):
                return pass_index
        self.passes.append(Pass(size))
        return len(self.passes) - 1


class PartialBuffer(NamedTuple):
    """A buffer of one state value for each partition and output of a pass."""

    owner: Pass
    state_index: int
    size: int
    dtype: DType


class LoweredKernel(NamedTuple):
    kernel: MapReduceKernel
    operands: list[Any]  # For each parameter: a Buffer, a PartialBuffer or a scalar's function.


def lower_pass(pass_: Pass, device: Device) -> list[LoweredKernel]:
    """Return one kernel, or two if `device` partitions the reductions."""
    axes, contiguous = _order_axes(pass_), ((pass_.size, 1),)
    sizes = tuple(length for length, _ in axes)

    def get_strides(array_layout: Layout) -> tuple[int, ...]:
        return tuple(layout.compute_offset(array_layout, step) for _, step in axes)

    output_strides, stores = get_strides(pass_.pattern or contiguous), pass_.output_stores
    reduced = tuple(bool(pass_.pattern) and stride == 0 for stride in output_strides)
    space = device.partition_space(IterationSpace(sizes, reduced), single_partition=False)
    states = [(r, index) for r in pass_.reductions for index in range(len(r.inputs))]

    first = _KernelBuilder(get_strides, states)
    body = first.build_expression(pass_.get_inputs(), pass_.element_stores, get_strides(contiguous))
    reducers = tuple((r.reducer, first.get_indices(r.inputs)) for r in pass_.reductions)
    if space.partition_count == 1:
        epilogue = first.build_expression(stores.values(), stores, output_strides)
        return [first.build_kernel(space, body, reducers, epilogue)]

    output_count = space.count_elements(reduced=False)
    partials = [
        PartialBuffer(
            pass_, state_index, space.partition_count * output_count, reduction.inputs[index].dtype
        )
        for state_index, (reduction, index) in enumerate(states)
    ]
    partial_strides = *output_strides, output_count
    epilogue = [Instruction("state", p.dtype, (), p.state_index) for p in partials]
    epilogue += [first.build_access(p, p.dtype, partial_strides, p.state_index) for p in partials]
    first_kernel = first.build_kernel(space, body, reducers, epilogue)

    def prepend_partition_axis(value: int, values: Sequence[int]) -> tuple[int, ...]:
        return value, *(values[axis] for axis in space.get_axes(reduced=False))

    # The second kernel reduces over the partitions, which replace the reduced axes.
    second = _KernelBuilder(lambda array: prepend_partition_axis(0, get_strides(array)), states)
    partial_strides = prepend_partition_axis(output_count, output_strides)
    body = [second.build_access(p, p.dtype, partial_strides) for p in partials]
    state_indices = iter(range(len(states)))
    reducers = tuple((name, tuple(next(state_indices) for _ in state)) for name, state in reducers)
    epilogue = second.build_expression(stores.values(), stores, (0, *partial_strides[1:]))
    sizes = prepend_partition_axis(space.partition_count, sizes)
    reduced = tuple(axis == 0 for axis in range(len(sizes)))
    merge_space = device.partition_space(IterationSpace(sizes, reduced), single_partition=True)
    return [first_kernel, second.build_kernel(merge_space, body, reducers, epilogue)]


def _order_axes(pass_: Pass) -> list[tuple[int, int]]:
    """Return the axes of a pass. A reduction follows the memory order of a full-size input."""
    axes = layout.derive_axes(pass_.get_boundaries(), pass_.size)
    layouts = [node.detail[1] for node in walk_nodes(pass_.get_inputs()) if node.name == "load"]
    reduced_count = sum(layout.compute_offset(pass_.pattern or (), step) == 0 for _, step in axes)
    is_order_dependent = any(REDUCERS[r.reducer].is_order_dependent for r in pass_.reductions)
    full_layouts = [pairs for pairs in layouts if all(stride for _, stride in pairs)]
    if pass_.element_stores or (reduced_count > 1 and is_order_dependent) or not full_layouts:
        return axes
    return sorted(axes, key=lambda axis: -abs(layout.compute_offset(full_layouts[0], axis[1])))


class _KernelBuilder:
    """Builds the expressions of one kernel, and assigns a parameter to each operand."""

    def __init__(self, get_strides: Callable[[Layout], tuple[int, ...]], states: list[Any]) -> None:
        self._get_strides, self._states = get_strides, states
        self._parameter_types: dict[Hashable, DType | PointerTo] = {}
        self._instruction_indices: dict[Node, int] = {}

    def _add_parameter(self, operand: Hashable, parameter_type: "DType | PointerTo") -> int:
        self._parameter_types.setdefault(operand, parameter_type)
        return list(self._parameter_types).index(operand)

    def build_access(
        self, buffer: Hashable, dtype: DType, strides: Sequence[int], *operands: int
    ) -> Instruction:
        """Return a store of the operand, or a load if there is none. `strides` count elements."""
        byte_strides = tuple(stride * dtype.itemsize for stride in strides)
        detail = self._add_parameter(buffer, PointerTo(U8)), byte_strides
        return Instruction("store" if operands else "load", dtype, operands, detail)

    def get_indices(self, nodes: Iterable[Node]) -> tuple[int, ...]:
        """Return the instruction index of each node in the most recent expression."""
        return tuple(self._instruction_indices[node] for node in nodes)

    def build_expression(
        self, roots: Iterable[Node], stores: dict[Buffer, Node], strides: Sequence[int]
    ) -> list[Instruction]:
        self._instruction_indices = indices = {n: i for i, n in enumerate(walk_nodes(roots))}
        return [
            Instruction(n.name, n.dtype, self.get_indices(n.operands), self._lower_detail(n))
            for n in indices
        ] + [self.build_access(b, n.dtype, strides, indices[n]) for b, n in stores.items()]

    def _lower_detail(self, node: Node) -> Any:
        match node.name:
            case "load":
                buffer, buffer_layout = node.detail
                return self._add_parameter(buffer, PointerTo(U8)), self._get_strides(buffer_layout)
            case "index":
                return self._get_strides(node.detail)
            case "argument":
                return self._add_parameter(node.detail, node.dtype)
            case "state":
                return self._states.index(node.detail)
        return node.detail

    def build_kernel(
        self,
        space: IterationSpace,
        body: Sequence[Instruction],
        reducers: Any,
        epilogue: Sequence[Instruction],
    ) -> LoweredKernel:
        types = tuple(self._parameter_types.values())
        kernel = MapReduceKernel(space, types, tuple(body), reducers, tuple(epilogue))
        return LoweredKernel(kernel, [*self._parameter_types])
