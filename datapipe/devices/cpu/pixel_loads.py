"""Reading pixels on the CPU: a load and a permute where possible, and otherwise a gather."""

from datapipe.core.schema import F32, F64, I32, I64, U8, U32
from datapipe.kernels.convert import convert
from datapipe.kernels.kernel import (
    PairedCoordinates,
    StoredPixels,
)
from datapipe.kernels.language.control import loop, when
from datapipe.kernels.language.memory import Variable, allocate_stack
from datapipe.kernels.language.values import (
    Operand,
    Value,
    as_value,
    clamp,
    constant,
    create_lane_indices,
    create_vector,
    get_target,
    minimum,
    where,
)


class ContiguousCoordinates(Value):
    """Coordinates among the `lanes` consecutive ones that begin at `start`."""

    def __init__(self, start: Value, offsets: Value) -> None:
        self.start, self.offsets = start.cast(I32), offsets
        super().__init__((offsets + self.start).ir, I32)

    def __add__(self, other: Operand) -> Value:
        if isinstance(other, Value) and other.lanes > 1:
            return super().__add__(other)
        return ContiguousCoordinates(self.start + other, self.offsets)

    def reverse_index(self, length: Operand, condition: Value) -> Value:
        start = self.start.reverse_index(length - self.lanes + 1, condition)
        return ContiguousCoordinates(start, self.offsets.reverse_index(self.lanes, condition))

    def reflect_index(self, length: Operand) -> Value:
        # Reflection moves no two coordinates apart, and its minimum is at an end or at 0.
        first, last = self.start, self.start + (self.lanes - 1)
        start = minimum(first.reflect_index(length), last.reflect_index(length))
        start = where((first < 0) & (last > 0), minimum(start, 0), start)
        return ContiguousCoordinates(start, super().reflect_index(length) - start)


def create_coordinates(start: Value, lanes: int) -> Value:
    return ContiguousCoordinates(start, create_lane_indices(lanes, I32))


class ClusteredCoordinates(Value):
    """The coordinates `start + offsets`, whose offsets are nonnegative."""

    def __init__(self, start: Value, offsets: Value) -> None:
        self.start, self.offsets = start, offsets
        super().__init__((offsets + start).ir, I32)

    def __add__(self, other: Operand) -> Value:
        if isinstance(other, Value) and other.lanes > 1:
            return super().__add__(other)
        return ClusteredCoordinates(self.start + other, self.offsets)


def load_materialized_pixels(pixels: StoredPixels, y: Value, x: Value) -> list[Value]:
    """Load consecutive pixels directly: with its margins, no vector in the image is clamped."""
    if y.lanes == 1 and isinstance(x, ClusteredCoordinates):
        return _load_clustered_pixels(pixels, y, x)
    if isinstance(x, PairedCoordinates):
        return _gather_pixels(pixels, y, x, is_materialized=True)
    if y.lanes == x.lanes == 1:  # One unsigned comparison limits the index at both ends.
        last_index = as_value(pixels.pixel_count - 1, I32).view(U32)
        return pixels.gather(minimum((y * pixels.width + x).view(U32), last_index))
    if y.lanes > 1 or x.lanes == 1 or not isinstance(x, ContiguousCoordinates):
        return load_stored_pixels(pixels, y, x, vector_count=2)
    index = (y * pixels.width + (x.start + x.lanes)).view(U32)
    index = minimum(index, as_value(pixels.pixel_count, I32).view(U32))
    start = pixels.base + (index.cast(I64) - x.lanes)
    vectors = [(start + offset).load(x.lanes) for offset in pixels.channel_offsets]
    return vectors if x.offsets.is_constant else [v.permute_lanes(x.offsets) for v in vectors]


def _load_clustered_pixels(pixels: StoredPixels, y: Value, x: ClusteredCoordinates) -> list[Value]:
    """Permute each vector that the coordinates span, or one for each lane if those are fewer."""
    lanes, offsets = x.lanes, x.offsets
    if pixels.dtype != F32 or lanes not in get_target().permutes:
        return _gather_pixels(pixels, y, x)
    start_index = y * pixels.width + x.start
    last_index = as_value(pixels.pixel_count - lanes, I32).view(U32)

    def permute_vector(offset: Operand) -> list[Value]:
        start = pixels.base + minimum((start_index + offset).view(U32), last_index).cast(I64)
        return [(start + c).load(lanes).permute_lanes(offsets) for c in pixels.channel_offsets]

    results = [Variable(value) for value in permute_vector(0)]

    def merge_vector(offset: Value) -> None:
        for result, value in zip(results, permute_vector(offset), strict=True):
            result.set(where((offsets & -lanes) == offset, value, result.get()))

    with when((offsets >= lanes).any()):
        merge_vector(constant(lanes, I32))
        with when((offsets >= 2 * lanes).any()):
            span = 1 - (-offsets).reduce_lanes("smin")
            is_sparse = span > lanes * lanes
            with loop(
                minimum(span, lanes * lanes),
                start=where(is_sparse, 0, constant(2 * lanes, I32)),
                step=lanes,
                dtype=I32,
            ) as offset:
                lane_offset = offsets.extract_lane(offset >> lanes.bit_length() - 1) & -lanes
                merge_vector(where(is_sparse, lane_offset, offset))
    return [result.get() for result in results]


def _gather_pixels(
    pixels: StoredPixels, y: Value, x: Value, is_materialized: bool = False
) -> list[Value]:
    """Load each lane separately: a pixel of bytes as one word, and a pair of pixels at once."""
    indices, step, count = pixels.compute_offsets(y, x), pixels.pixel_stride, pixels.pixel_count
    if indices.lanes == 1:
        return pixels.gather(indices)
    is_paired = isinstance(x, PairedCoordinates)
    word_dtype = F64 if is_paired else F32  # Floats are inserted into vectors in fewer steps.

    def load_words(offset: Operand, starts: Value, channel: int = 0) -> tuple[Value, Value]:
        """Return the elements at which the words start, and the words."""
        loads = x.shared_loads if isinstance(x, PairedCoordinates) else {}
        if (key := (id(pixels), y.ir, channel)) not in loads:
            scalars = (starts.shuffle_lanes([n]).view(U32).cast(I64) for n in range(starts.lanes))
            base = pixels.base + offset
            words = create_vector([(base + n).view(word_dtype).load() for n in scalars])
            loads[key] = starts, words
        result: tuple[Value, Value] = loads[key]
        return result

    # The last pixel's word would exceed the image, so it is loaded from an earlier address.
    is_packed = pixels.base.dtype == U8 and step == len(pixels.channel_offsets)
    if is_packed and isinstance(count, int) and word_dtype.itemsize <= count * step < 2**31:
        offsets = (y * pixels.width + x) * step
        starts, words = load_words(0, clamp(offsets, 0, count * step - word_dtype.itemsize))
        shifts, words = ((offsets - starts) << 3).view(U32), words.view(U32)
        if not is_paired:
            return _unpack_channels(pixels, (words >> (shifts & 31)).view(I32))
        low, high = _split_pairs(words)  # Shifting 32-bit halves takes half as many vectors.
        low = where(shifts < 32, low, high) >> (shifts & 31)
        return _unpack_channels(pixels, (low | (high << 1) << (~shifts & 31)).view(I32))
    if is_paired and is_materialized and pixels.dtype == F32:
        values = []
        for channel, offset in enumerate(pixels.channel_offsets):
            starts, words = load_words(offset, minimum(indices, count - 2), channel)
            values.append(where(indices == starts, *_split_pairs(words.view(F32))))
        return values
    return pixels.gather(indices)


def _split_pairs(value: Value) -> list[Value]:
    return [value.shuffle_lanes(range(start, value.lanes, 2)) for start in (0, 1)]


def _unpack_channels(pixels: StoredPixels, words: Value) -> list[Value]:
    return [((words >> 8 * c) & 255).cast(pixels.dtype) for c in pixels.channel_offsets]


def load_stored_pixels(pixels: StoredPixels, y: Value, x: Value, vector_count: int) -> list[Value]:
    """Load from a window of `vector_count` vectors if possible, as for crops, flips and resizes."""
    lanes = x.lanes
    is_contiguous = isinstance(x, ContiguousCoordinates)
    vector_count = 1 if is_contiguous else vector_count
    exceeds_window = pixels.pixel_count < vector_count * lanes  # A bool, if the size is fixed.
    if (
        y.lanes > 1
        or lanes == 1
        or exceeds_window is True
        or pixels.pixel_stride > len(pixels.channel_offsets)
    ):
        return _gather_pixels(pixels, y, x)
    if isinstance(x, ContiguousCoordinates):
        start, offsets = x.start, x.offsets
    else:
        offsets = x - (start := x.reduce_lanes("smin"))
        exceeds_window = (offsets.view(U32) >= vector_count * lanes).any() | exceeds_window
    if exceeds_window is False:
        return _load_window(pixels, y * pixels.width + start, offsets, vector_count)
    results = [
        Variable(constant(0, pixels.dtype).broadcast_lanes(lanes)) for _ in pixels.channel_offsets
    ]
    with when(~exceeds_window):
        values = _load_window(pixels, y * pixels.width + start, offsets, vector_count)
        for result, value in zip(results, values, strict=True):
            result.set(value)
    with when(exceeds_window):  # This is rare, so it is a small loop that compiles quickly.
        buffer = allocate_stack(pixels.dtype, lanes * len(results))
        with loop(lanes) as lane:
            values = pixels.gather(pixels.compute_offsets(y, x.extract_lane(lane)))
            for channel, value in enumerate(values):
                (buffer + (lane + channel * lanes)).store(value)
        for channel, result in enumerate(results):
            result.set((buffer + channel * lanes).load(lanes))
    return [result.get() for result in results]


def _load_window(
    pixels: StoredPixels, start_index: Value, offsets: Value, vector_count: int
) -> list[Value]:
    """Return the pixels at `start_index + offsets`, from a window that is clamped to the image."""
    lanes, step = offsets.lanes, pixels.pixel_stride
    clamped_index = clamp(start_index, 0, pixels.pixel_count - vector_count * lanes)
    start = pixels.base + clamped_index.cast(I64) * step
    offsets += start_index - clamped_index
    if step > 1 and pixels.base.dtype == U8:  # A pixel fits a word, so one permute suffices.
        # Two overlapping loads of a power of two compile to fewer shuffles than one of 3 * lanes.
        half, overlap = 2 * lanes, (4 - step) * lanes
        indices = [lane * step + min(byte, step - 1) for lane in range(lanes) for byte in range(4)]
        indices = [index if index < half else index + overlap for index in indices]
        padded = start.load(half).shuffle_lanes(indices, (start + (half - overlap)).load(half))
        words = padded.view(F32).permute_lanes(offsets).view(I32)
        return _unpack_channels(pixels, words)
    interleaved, values = start.load(lanes * step) if step > 1 else None, []
    for channel in pixels.channel_offsets:
        if interleaved is None:
            vectors = [(start + (channel + i * lanes)).load(lanes) for i in range(vector_count)]
        else:
            vectors = [interleaved.shuffle_lanes(range(channel, lanes * step, step))]
        low, *high = (convert(vector, pixels.dtype).permute_lanes(offsets) for vector in vectors)
        values.append(where(offsets < lanes, low, high[0]) if high else low)
    return values
