"""What determines the pixels of a decoded image, besides its bytes."""

from typing import NamedTuple, TypeAlias

Region: TypeAlias = tuple[int, int, int, int]  # (top, left, height, width)

_MAX_REDUCTION = 8


class DecodeOptions(NamedTuple):
    channels: int = 3
    background: tuple[int, int, int] = (255, 255, 255)
    size: tuple[int, int] | None = None
    resize_mode: str = "crop"
    on_error: str = "raise"
    decode_mode: str = "per_batch"  # Or "once".
    is_mode_automatic: bool = False  # "once" then applies only if the pixels fit.
    allows_reduction: bool = True
    common_size: tuple[int, int] | None = None  # Of all images in a sample.
    requires_common_size: bool = False  # An image of another size is then a fault.

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        return self.size or (self.common_size if self.requires_common_size else None)


class MinimumSize(NamedTuple):
    """The smallest image, in pixels, that DCT scaling may reduce a JPEG to."""

    height: float
    width: float
    area: float


def select_reduction(height: int, width: int, minimum_size: MinimumSize | None) -> int:
    """Return the largest of 1, 2, 4 and 8 that keeps an image at least `minimum_size`."""
    # The decoder infers the scale from the scaled width, which is ambiguous for a narrower image.
    if minimum_size is None or height < _MAX_REDUCTION or width < _MAX_REDUCTION:
        return 1
    min_height, min_width, min_area = minimum_size
    reduction = 1
    while reduction < _MAX_REDUCTION:
        reduced_height, reduced_width = -(-height // (2 * reduction)), -(-width // (2 * reduction))
        if (
            reduced_height < min_height
            or reduced_width < min_width
            or reduced_height * reduced_width < min_area
        ):
            break
        reduction *= 2
    return reduction
