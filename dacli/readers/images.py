"""Frames in image files: TIFF through tifffile, and other formats through Pillow."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dacli.errors import InputError
from dacli.files import read_signature
from dacli.readers.array_files import Index, StoredArray, wrap_read_errors

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK = 0, 1
FRAMES = ""
"""The name of an image file's only array."""
IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".pgm", ".jpg", ".jpeg")


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES or read_signature(path).startswith((b"\x89PNG", *_TIFF))


@contextmanager
def open_frames(path: Path) -> Iterator[dict[str, StoredArray]]:
    """Like `open_arrays`, with the one array `FRAMES`: greyscale, (frames, height, width)."""
    is_tiff = read_signature(path).startswith(_TIFF)
    with ExitStack() as resources:
        with wrap_read_errors(path):
            frames = _open_tiff(path, resources) if is_tiff else _open_with_pillow(path, resources)
        yield {FRAMES: frames}


def _open_with_pillow(path: Path, resources: ExitStack) -> StoredArray:
    from PIL import Image

    image: Any = resources.enter_context(Image.open(path))
    if any(str(tile.args).startswith(("RGB;16", "RGBA;16", "LA;16")) for tile in image.tile):
        raise InputError(f"{path.name} has several 16-bit channels. Save it as greyscale, or as TIFF.")
    if image.format == "PPM" and image.mode in ("L", "I"):
        # Pillow stretches a PGM's counts to 8 or 16 bits, unless they are declared to span that range.
        (tile,), (raw_mode, maximum) = image.tile, ("L", 255) if image.mode == "L" else ("I;16B", 65535)
        is_text = tile.codec_name == "ppm_plain"
        codec, args = (tile.codec_name, (image.mode, maximum)) if is_text else ("raw", raw_mode)
        image_bytes = tile.offset + prod(image.size) * (1 if image.mode == "L" else 2)
        if not is_text and path.stat().st_size >= 2 * image_bytes:
            raise InputError(f"{path.name} has several PGM images. Save one per file, or a TIFF stack.")
        image.tile = [tile._replace(codec_name=codec, args=args)]
    # An animated PNG may start with a still image that is not one of its frames.
    pages = range(bool(image.default_image), image.n_frames) if image.format == "PNG" else range(1)

    def read_index(index: Index) -> NDArray[Any]:
        return np.stack([_read_page(image, page) for page in pages[index[0]]])

    return StoredArray(path, (len(pages), image.height, image.width), np.dtype(np.uint16), read_index)


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Raise the first error that tifffile logs. It only logs a broken page chain, and then continues."""
    messages: list[str] = []

    def capture_record(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            messages.append(record.getMessage().rpartition("> ")[2])
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(capture_record)
    try:
        yield
    finally:
        logger.removeFilter(capture_record)
    if messages:
        raise ValueError(messages[0])


@_raise_logged_errors()
def _open_tiff(path: Path, resources: ExitStack) -> StoredArray:
    from tifffile import TiffFile

    file: Any = resources.enter_context(TiffFile(path))
    pages = [page for page in file.pages if not page.is_reduced]
    first = pages[0]
    if other_shape := next((page.shape for page in pages if page.shape != first.shape), None):
        raise InputError(f"The pages of {path.name} differ in shape: {first.shape} and {other_shape}.")
    # Above 4 GB, ImageJ writes a header for the first page only, and the other pages follow contiguously.
    page_count = file.series[0].size // first.size if len(pages) == 1 else len(pages)
    declared_count = (file.imagej_metadata or {}).get("images", 0)
    if len(pages) == 1 and page_count < declared_count:
        raise ValueError(f"the header declares {declared_count} frames")
    shape = first.imagelength, first.imagewidth
    depth = first.imagedepth * (1 if _has_channels(first) else first.samplesperpixel)

    @lru_cache(maxsize=1)
    def read_volume(index: int) -> NDArray[Any]:
        """Return the `depth` frames of a page."""
        if page_count > len(pages):
            dtype, offset = first.dtype.newbyteorder(file.byteorder), first.dataoffsets[0]
            values = np.fromfile(path, dtype, first.size, offset=offset + index * first.nbytes)
            return _convert_tiff_values(values, first).reshape(depth, *shape)
        return _decode_tiff_page(path, pages[index]).reshape(depth, *shape)

    def read_index(index: Index) -> NDArray[Any]:
        return np.stack([read_volume(i // depth)[i % depth] for i in range(page_count * depth)[index[0]]])

    return StoredArray(path, (page_count * depth, *shape), first.dtype, read_index)


def _decode_tiff_page(path: Path, page: Any) -> NDArray[Any]:
    """Decode with tifffile or, where that needs another package, as for LZW and 12 bits, with Pillow."""
    from PIL import Image
    from tifffile import TIFF

    has_codec = page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS
    if has_codec and page.bitspersample != 12:
        return _convert_tiff_values(page.asarray(maxworkers=1), page)
    with Image.open(path) as image:
        values = _read_page(image, page.index)
    # Pillow inverts min-is-white pages of up to 8 bits, and no others.
    return values if page.bitspersample <= 8 or "S" in page.axes else _convert_tiff_values(values, page)


def _convert_tiff_values(values: NDArray[Any], page: Any) -> NDArray[Any]:
    """Return the decoded `values` of `page` as grey values that rise with the light."""
    values = values.reshape(page.shape)
    if page.photometric == _MIN_IS_WHITE:
        values = -values if values.dtype.kind == "f" else ~values
    if "S" not in page.axes:
        return values
    axis = page.axes.index("S")
    if _has_channels(page):
        return _convert_to_grey(np.moveaxis(values, axis, -1))
    return np.moveaxis(values, axis, 0)


def _has_channels(page: Any) -> bool:
    """Return whether a pixel's samples are colours or alpha. Three or more grey samples are frames."""
    return bool(page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK) or page.samplesperpixel == 2)


def _read_page(image: Any, page: int) -> NDArray[Any]:
    image.seek(page)
    values = np.asarray(image.convert("RGBA") if image.mode in ("P", "PA", "CMYK", "YCbCr") else image)
    return _convert_to_grey(values) if values.ndim == 3 else values


def _convert_to_grey(channels: NDArray[Any]) -> NDArray[Any]:
    """Average red, green and blue. The last of two or four channels is alpha."""
    return channels[..., :3].mean(axis=-1, dtype=np.float32) if channels.shape[-1] > 2 else channels[..., 0]
