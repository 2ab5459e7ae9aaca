"""Finding input files, and opening them whether or not they are compressed."""

import glob
import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from dacli.errors import InputError

_BLOCK_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DIGITS = re.compile(r"(\d{1,100})")
# Hidden files, Office's lock files, and what macOS and Windows add to directories.
_IGNORED_PREFIXES = (".", "~$", "__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_NON_DATA_SUFFIXES = frozenset(
    {".doc", ".docx", ".htm", ".html", ".md", ".pdf", ".pptx", ".rst", ".tex"}
    | {".bat", ".ipynb", ".m", ".madx", ".py", ".pyc", ".sh", ".sub"}
    | {".bak", ".cfg", ".err", ".ini", ".json", ".log", ".toml", ".xml", ".yaml", ".yml"}
    | {".bmp", ".eps", ".gif", ".jpeg", ".jpg", ".png", ".svg", ".tif", ".tiff"}
)

_IMAGE_FIX = "`dacli reduce` and `dacli cluster` read pictures; here, give a table."
_ARRAY_FIX = "Save the array that you mean as a CSV or Parquet table."
_ARCHIVE_FIX = "Unpack it first."
# The name of each format and the fix to suggest, by its magic bytes.
_BINARY_FORMATS = {
    rb"\x89PNG": ("a PNG picture", _IMAGE_FIX),
    rb"\xff\xd8\xff": ("a JPEG picture", _IMAGE_FIX),
    rb"II[*+]\0|MM\0[*+]": ("a TIFF picture", _IMAGE_FIX),
    rb"GIF8[79]a": ("a GIF picture", _IMAGE_FIX),
    rb"BM.{4}\0{4}": ("a BMP picture", _IMAGE_FIX),
    rb"%PDF-": ("a PDF document", "Give the data that it was made from."),
    rb"MATLAB \d\.\d MAT": ("a MATLAB .mat file", _ARRAY_FIX),
    rb"\x89HDF": ("an HDF5 file", _ARRAY_FIX),
    rb"\x93NUMPY": ("a NumPy .npy array", _ARRAY_FIX),
    rb"PK\x03\x04.{26}[^\0]*?\.npy": ("a NumPy .npz archive", _ARRAY_FIX),
    rb"root\0": ("a ROOT file", _ARRAY_FIX),
    rb"SDDS\d\s": ("an SDDS file", "`dacli anomalies` reads turn-by-turn SDDS; here, give a table."),
    rb"SQLite format 3\0": ("an SQLite database", "Export the table that you mean as CSV."),
    rb"\x80[\x02-\x05]": ("a Python pickle", "Opening one can run code. Save the data as CSV or Parquet."),
    rb"PAR1": ("a Parquet table", "A text file is needed here."),
    rb"ARROW1": ("a Feather table", "A text file is needed here."),
    rb"\xd0\xcf\x11\xe0": ("an old or encrypted Excel workbook", "Save it as .xlsx or CSV."),
    rb"PK\x03\x04.{26}mimetype": ("an OpenDocument file", "Save it as .xlsx or CSV."),
    rb"PK\x03\x04": ("a zip archive or an Office file", "Unpack it, or save its table as CSV."),
    rb".{257}ustar(\0|  \0)": ("a tar archive", _ARCHIVE_FIX),
    rb"BZh\d1AY": ("compressed with bzip2", _ARCHIVE_FIX),
    rb"\xfd7zXZ": ("compressed with xz", _ARCHIVE_FIX),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _ARCHIVE_FIX),
    rb"version https://git-lfs": ("only a Git LFS pointer", "Fetch the data with `git lfs pull`."),
}


def get_natural_sort_key(text: object) -> tuple[str | int, ...]:
    """Return a sort key that puts seed2 before seed10."""
    parts = _DIGITS.split(str(text).casefold())
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def expand_paths(paths: Iterable[Path]) -> list[Path]:
    """Return the distinct files in `paths`. Directories, recursively, and globs expand in natural order."""
    files: dict[str, None] = {}
    for path in map(Path, paths):
        matches = [str(path)] if os.path.lexists(path) else glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches.sort(key=get_natural_sort_key)
        with _wrap_access_errors(path):
            matched_files = [file for match in matches for file in _list_files(Path(match))]
        if not matched_files:
            cause = "is a dead link" if path.is_symlink() else "matches no file or directory"
            raise InputError(f"{path} {'is an empty directory' if path.is_dir() else cause}. Check the path.")
        files.update(dict.fromkeys(matched_files))
    return list(map(Path, files))


def find_data_files(paths: Iterable[Path], extra_suffixes: Collection[str] = ()) -> list[Path]:
    """Expand `paths`, and drop documents, scripts, logs, settings, images and run directories.

    A file listed in `paths` is always kept, as are those with one of `extra_suffixes`, such as ".json".
    """
    explicit_paths = dict.fromkeys(map(Path, paths))
    files, suffixes = expand_paths(explicit_paths), _NON_DATA_SUFFIXES.difference(extra_suffixes)
    summaries = (file.parent for file in files if file.name == "summary.json")
    runs = tuple(f"{run}{os.sep}" for run in summaries if (run / "config.yaml").exists())
    files = [file for file in files if file in explicit_paths or file.suffix.lower() not in suffixes]
    return [file for file in files if not str(file).startswith(runs) or file in explicit_paths] or files


def _list_files(path: Path) -> Iterable[str]:
    if path.is_dir():
        return _walk_directory(str(path), {os.path.realpath(path)})
    return [str(path)] if path.is_file() else []


def _walk_directory(directory: str, visited: set[str]) -> Iterator[str]:
    """Yield the files below `directory`. `visited` holds the symlink targets so far, to stop cycles."""
    with os.scandir(directory) as entries:
        children = sorted(entries, key=lambda entry: get_natural_sort_key(entry.name))
    for child in children:
        if child.name.startswith(_IGNORED_PREFIXES) or (child.is_symlink() and not Path(child).exists()):
            continue
        if child.is_file():
            yield child.path
        elif child.is_dir(follow_symlinks=False):
            yield from _walk_directory(child.path, visited)
        elif child.is_dir():
            target = os.path.realpath(child)
            if target not in visited and not Path(directory).resolve().is_relative_to(target):
                yield from _walk_directory(child.path, visited | {target})


@contextmanager
def _wrap_access_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged or truncated gzip file. Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for binary reading, with gzip decompressed."""
    with _wrap_access_errors(path), Path(path).open("rb") as stream:
        is_compressed = stream.peek().startswith(_GZIP_MAGIC)
        yield cast("BinaryIO", gzip.GzipFile(fileobj=stream)) if is_compressed else stream


def read_signature(path: Path) -> bytes:
    """Return the first 16 bytes of the decompressed content, which identify binary formats."""
    with open_bytes(path) as stream:
        return stream.read(16)


def is_gzip_file(path: Path) -> bool:
    with open_bytes(path) as stream:
        return isinstance(stream, gzip.GzipFile)


def reject_binary_file(path: Path) -> None:
    """Raise an `InputError` that names the format if `path` has a known binary one."""
    with open_bytes(path) as stream:
        start = stream.read(512)
    for pattern, (format_name, fix) in _BINARY_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{path} is {format_name}. {fix}")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8, UTF-16 or Windows-1252 file, with universal newlines and no byte order mark."""
    reject_binary_file(path)
    with open_bytes(path) as stream:
        # Leaving out ASCII blocks keeps a large table out of memory.
        content = b"".join(b for b in iter(lambda: stream.read(_BLOCK_BYTES), b"") if not b.isascii())
        stream.seek(0)
        yield io.TextIOWrapper(stream, _detect_encoding(content, path) if content else "utf_8_sig")


def _detect_encoding(content: bytes, path: Path) -> str:
    from charset_normalizer import from_bytes

    # Tables are not prose, so the library is given too little of them to judge the language.
    match = from_bytes(content, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def read_text(path: Path) -> str:
    with open_text(path) as stream:
        return stream.read()
