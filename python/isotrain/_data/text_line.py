"""The text-line resize."""

from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._base import checks as check
from .._base.context import Now

Sizes = int | Sequence[int] | None


class TextLine(NamedTuple):
    """A resized line of text, as `TextLineResize` returns it.

    Attributes:
        image: The pixels, with any padding on the right.
        resize_shape: The shape without the padding.
        valid_ratio: The share of the width that is not padding.
    """

    image: NDArray[np.uint8]
    resize_shape: tuple[int, ...]
    valid_ratio: float


class TextLineResize:
    """Resizes an image of a line of text to a fixed height, as MMOCR's `ResizeOCR` does.

    The three sizes may be lists of one length, of which each training shard takes its own entry,
    and validation the first.

    Args:
        height: The height of the result.
        min_width: A narrower line is stretched to this.
        max_width: A wider line is squeezed to this, and a narrower one is padded to it.
        keep_aspect_ratio: With `False`, every line is resized to `max_width`.
        width_divisor: The width that keeps the proportions is rounded to a multiple of this.
        pad_value: The shade of the padding, from 0 to 255.

    Examples:
        >>> import numpy as np
        >>> resize = isotrain.TextLineResize(32, max_width=128)
        >>> line = resize(np.zeros((16, 32, 3), np.uint8))
        >>> line.image.shape, line.resize_shape, line.valid_ratio
        ((32, 128, 3), (32, 64, 3), 0.5)
    """

    def __init__(
        self,
        height: int | Sequence[int],
        min_width: Sizes = None,
        max_width: Sizes = None,
        *,
        keep_aspect_ratio: bool = True,
        width_divisor: int = 16,
        pad_value: int = 0,
    ) -> None:
        heights = _sizes("height", height, None)
        narrowest = _sizes("min_width", min_width, len(heights))
        widest = _sizes("max_width", max_width, len(heights))
        if not keep_aspect_ratio and max_width is None:
            raise ValueError("without keep_aspect_ratio, max_width must be set")
        self._scales = list(zip(heights, narrowest, widest, strict=True))
        self.keep_aspect_ratio = bool(keep_aspect_ratio)
        self.width_divisor = check.whole("width_divisor", width_divisor)
        self.pad_value = check.whole("pad_value", pad_value, 0, 255)

    @overload
    def __call__(self, image: NDArray[np.uint8]) -> TextLine: ...
    @overload
    def __call__(self, image: MutableMapping[str, Any]) -> MutableMapping[str, Any]: ...

    def __call__(self, image: Any) -> Any:
        """Resizes one line.

        Args:
            image: A `uint8` array of height, width and, if it has them, 1 or 3 channels; or a
                pipeline's dict with one as `img`.

        Returns:
            A `TextLine` for an array. A dict is returned itself, with a new `img`, `img_shape`,
                `resize_shape`, `pad_shape` and `valid_ratio`.
        """
        if isinstance(image, MutableMapping):
            line = self._resize(image["img"])
            image.update(img=line.image, valid_ratio=line.valid_ratio, pad_shape=line.image.shape)
            image.update(img_shape=line.resize_shape, resize_shape=line.resize_shape)
            return image
        return self._resize(image)

    def _resize(self, image: object) -> TextLine:
        array = np.asarray(image)
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in [(), (1,), (3,)]:
            found = f"{array.dtype} of shape {array.shape}"
            raise ValueError(f"image must be uint8 rows of 1 or 3 channels, not {found}")
        shard = Now.sample.shard if Now.sample and Now.sample.training else 0
        pixels, height, padded, width, valid_ratio = _native.resize_text_line(
            array.tobytes(), np.atleast_3d(array).shape, self, shard
        )
        resized = np.frombuffer(pixels, np.uint8).reshape(height, padded, *array.shape[2:])
        return TextLine(resized, (height, width, *array.shape[2:]), valid_ratio)


def _sizes(name: str, sizes: Sizes, count: int | None) -> list[int | None]:
    if sizes is None and count:
        return [None] * count
    if not isinstance(sizes, list | tuple):
        return [check.whole(name, sizes)] * (count or 1)
    if not sizes or len(sizes) != (count or len(sizes)):
        raise ValueError(f"{name} must have an entry for each height, and has {len(sizes)}")
    return [check.whole(name, size) for size in sizes]
