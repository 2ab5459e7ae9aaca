"""Lazy access to the named arrays of .npy, .npz, HDF5 and MATLAB files.

Nothing is unpickled, and HDF5 links are followed only to files in or below the linking file's directory.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import IO, Any, Self
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dacli.errors import InputError, wrap_errors
from dacli.files import open_bytes, read_signature, reject_binary_file
from dacli.limits import MAX_SAMPLE_VALUES

_NPY, _ZIP, _HDF5, _MATLAB = b"\x93NUMPY", b"PK\x03\x04", b"\x89HDF\r\n\x1a\n", b"MATLAB"
_SUFFIXES = (".npy", ".npz", ".mat", ".h5", ".hdf5")
_MAX_BYTES = 8 * MAX_SAMPLE_VALUES

type Index = tuple[slice, ...]
type _NamedArrays = Iterator[tuple[str, StoredArray]]


@dataclass(frozen=True)
class StoredArray:
    """An array in an open file. Text has dtype kind `U`, and a MATLAB array has its shape in MATLAB."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_index: Callable[[Index], Any] = field(repr=False)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The attributes of an HDF5 dataset."""
    column_major: bool = False
    """True for MATLAB, whose users stack along the last axis."""
    is_link: bool = False
    """True if the values are in another HDF5 file."""

    @classmethod
    def from_array(cls, path: Path, values: NDArray[Any]) -> Self:
        return cls(path, values.shape, values.dtype, values.__getitem__)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def read(self, span: slice = slice(None), axis: int = 0) -> NDArray[Any]:
        """Return the contiguous `span` of `axis`, by default the whole array, in native byte order."""
        index = tuple(span if dimension == axis else slice(None) for dimension in range(self.ndim))
        count = prod(len(range(length)[part]) for length, part in zip(self.shape, index, strict=True))
        _check_byte_count(count * self.dtype.itemsize, self.path)
        with wrap_read_errors(self.path):
            values = np.asarray(self.read_index(index))
        return values.astype(values.dtype.newbyteorder("="), copy=False)


def is_array_file(path: Path) -> bool:
    """Return whether `open_arrays` reads `path`. An .npz needs its suffix, as workbooks are zip files too."""
    return read_signature(path).startswith((_NPY, _HDF5, _MATLAB)) or path.suffix.lower() in _SUFFIXES


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """Yield the numeric, time and text arrays of `path` by name, readable until the block exits.

    Groups, structs and record fields give names such as `camera/frames`. The array of an .npy file is named
    after the file. MATLAB vectors have one axis, and MATLAB scalars none.
    """
    signature = read_signature(path)
    if not signature.startswith((_NPY, _ZIP, _HDF5, _MATLAB)):
        reject_binary_file(path)
    with ExitStack() as resources:
        with wrap_read_errors(path), warnings.catch_warnings(action="ignore"):
            arrays = {
                field_name: field_array
                for name, array in _list_arrays(path, signature, resources)
                for field_name, field_array in _split_fields(name, array)
                if field_array.dtype.kind in "biufcUMm"
            }
        if not arrays:
            raise InputError(
                f"{path.name} contains no numeric array, and dacli never unpickles Python objects. "
                "Save plain arrays, for example with numpy.save."
            )
        yield arrays


def is_matlab_hdf5_file(path: Path) -> bool:
    """Return whether an HDF5 file follows MATLAB's header, which may state the version 7.0 or 7.3."""
    with open_bytes(path) as stream:
        return stream.read(len(_MATLAB)) == _MATLAB and stream.read(514).endswith(_HDF5)


def wrap_read_errors(path: Path) -> AbstractContextManager[None]:
    """Report any library exception raised while reading `path` as damage to that file."""
    return wrap_errors(f"{path.name} is damaged or truncated", "Copy or save it again.")


def _check_byte_count(byte_count: int, path: Path) -> None:
    if byte_count > _MAX_BYTES:
        raise InputError(f"{path.name} unpacks to {byte_count:,} bytes; the limit is {_MAX_BYTES:,}.")


def _list_arrays(path: Path, signature: bytes, resources: ExitStack) -> _NamedArrays:
    if signature.startswith(_NPY):
        yield path.name.partition(".npy")[0], _open_npy(path, resources.enter_context(open_bytes(path)))
    elif signature.startswith(_ZIP):
        archive = resources.enter_context(ZipFile(path))
        for name in archive.namelist():
            if name.endswith(".npy"):
                yield name.removesuffix(".npy"), _open_npy(path, resources.enter_context(archive.open(name)))
    elif signature.startswith(_HDF5) or is_matlab_hdf5_file(path) or path.suffix.lower() in (".h5", ".hdf5"):
        yield from _list_hdf5_arrays(path, resources, is_matlab=signature.startswith(_MATLAB))
    else:
        yield from _list_matlab_5_arrays(path)


def _split_fields(name: str, array: StoredArray) -> _NamedArrays:
    """Yield each field of a record array as a separate array, with bytes decoded to text."""
    read_index, metadata = array.read_index, array.dtype.metadata
    vlen_type = metadata.get("vlen") if metadata else None
    if array.dtype.names:
        for key in array.dtype.names:
            dtype, read_field = array.dtype[key], partial(_read_field, array, key)
            child = replace(array, shape=array.shape + dtype.shape, dtype=dtype.base, read_index=read_field)
            yield from _split_fields(f"{name}/{key}", child)
    elif array.dtype.kind == "S" or vlen_type in (str, bytes):
        yield name, replace(array, dtype=np.dtype("U1"), read_index=lambda at: _decode_text(read_index(at)))
    elif vlen_type is None:
        yield name, array


def _read_field(array: StoredArray, key: str, index: Index) -> Any:
    return array.read_index(index)[key]


def _decode_text(values: Any) -> NDArray[np.str_]:
    return np.strings.decode(np.asarray(values, dtype=bytes), "utf-8", "replace")


def _open_npy(path: Path, stream: IO[bytes]) -> StoredArray:
    """Read with `seek` instead of mmap, since mapped pages would count as the process's memory."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    data_offset = stream.tell()
    row_count, *row_shape = shape[::-1] if fortran_order else shape or (1,)
    row_bytes = prod(row_shape) * dtype.itemsize

    def read_rows(span: slice) -> NDArray[Any]:
        rows = range(row_count)[span]
        _check_byte_count(len(rows) * row_bytes, path)
        values = np.empty((len(rows), *row_shape), dtype)
        stream.seek(data_offset + rows.start * row_bytes)
        if stream.readinto(values.reshape(-1).view(np.uint8)) < values.nbytes:  # type: ignore[attr-defined]
            raise EOFError("the file ends before its last value")
        return values

    read_all_rows = cache(lambda: read_rows(slice(None)))

    def read_index(index: Index) -> Any:
        if fortran_order or not shape:
            return read_all_rows().T.reshape(shape)[index]
        return read_rows(index[0])[(slice(None), *index[1 : len(shape)])]

    return StoredArray(path, shape, dtype, read_index)


def _list_hdf5_arrays(path: Path, resources: ExitStack, is_matlab: bool) -> _NamedArrays:
    import h5py

    source = resources.enter_context(open_bytes(path)) if path.suffix == ".gz" else path
    file = resources.enter_context(h5py.File(source, "r", locking=False))
    datasets, links = _find_datasets(file, ""), dict[str, Any]()
    file.visititems_links(links.__setitem__)
    has_stack = any(dataset.ndim > 2 for dataset in datasets.values())
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            with suppress(InputError) if has_stack else nullcontext():  # Then the link is to metadata.
                target = h5py.File(_resolve_link(path, name, link.filename), "r", locking=False)
                datasets |= _find_datasets(resources.enter_context(target)[link.path], name)
    for name, dataset in datasets.items():
        if not is_matlab:
            read_index = partial(_read_dataset, path, dataset)
            array = StoredArray(path, dataset.shape, dataset.dtype, read_index, dataset.attrs)
            yield name, replace(array, is_link=dataset.is_virtual or dataset.file != file)
        elif not name.startswith("#") and (matlab_array := _open_matlab_73_dataset(path, dataset)):
            yield name, _squeeze_matlab_array(matlab_array)


def _find_datasets(node: Any, name: str) -> dict[str, Any]:
    """Return the datasets at or below `node`, with their paths appended to `name`."""
    import h5py

    nodes = {"": node}
    if isinstance(node, h5py.Group):
        node.visititems(nodes.__setitem__)
    datasets = ((key, item) for key, item in nodes.items() if isinstance(item, h5py.Dataset))
    return {f"{name}/{key}".strip("/"): dataset for key, dataset in datasets if dataset.shape is not None}


def _resolve_link(path: Path, name: str, target: str) -> Path:
    """Return the file `target` in the directory of `path`. Like HDF5, try its base name too."""
    directory = Path(os.path.normpath(path.absolute().parent))
    for candidate in map(Path, map(os.path.normpath, (directory / target, directory / Path(target).name))):
        if candidate.is_relative_to(directory) and candidate.is_file():
            return candidate
    raise InputError(
        f"{path.name} links '{name}' to {target}, which is not in its directory. Copy that file beside it."
    )


def _read_dataset(path: Path, dataset: Any, index: Index) -> Any:
    if dataset.external:
        raise InputError(f"{path.name} stores '{dataset.name}' in raw files. Copy it into the HDF5 file.")
    sources = {source.file_name for source in dataset.virtual_sources()} if dataset.is_virtual else set()
    for source in sources - {"."}:
        _resolve_link(path, dataset.name, source)  # HDF5 would silently read a missing source as zeros.
    try:
        return dataset[index[: dataset.ndim]]
    except OSError:
        import h5py

        properties = dataset.id.get_create_plist()
        for code, *_, name in map(properties.get_filter, range(properties.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                raise InputError(
                    f"{path.name} needs the HDF5 compression plugin {code} "
                    f"({_decode_text(name)}). Set HDF5_PLUGIN_PATH to its directory, or save with gzip."
                ) from None
        raise


def _open_matlab_73_dataset(path: Path, dataset: Any) -> StoredArray | None:
    """Undo MATLAB's encoding: reversed axes, text as UTF-16, and cell arrays as references."""

    def decode_lines(characters: Any) -> list[str]:
        return [line.astype("<u2").tobytes().decode("utf-16-le").rstrip() for line in characters[()].T]

    if "MATLAB_empty" in dataset.attrs or "MATLAB_object_decode" in dataset.attrs:
        return None
    matlab_class = dataset.attrs.get("MATLAB_class")
    if matlab_class == b"char":
        return StoredArray.from_array(path, np.array(decode_lines(dataset)))
    if matlab_class != b"cell":
        return StoredArray(path, dataset.shape[::-1], dataset.dtype, lambda index: dataset[index[::-1]].T)
    cells = [dataset.file[reference] for reference in dataset[()].T.ravel()]
    if any(cell.attrs.get("MATLAB_class") != b"char" for cell in cells):
        return None
    texts = ["" if "MATLAB_empty" in cell.attrs else decode_lines(cell)[0] for cell in cells]
    return StoredArray.from_array(path, np.array(texts))


def _list_matlab_5_arrays(path: Path) -> _NamedArrays:
    """Load the whole file, since this format has no partial reads."""
    from scipy.io import loadmat, whosmat

    _check_byte_count(sum(prod(shape) for _, shape, _ in whosmat(path)), path)
    for name, value in loadmat(path).items():
        if not name.startswith("__"):
            yield from _flatten_matlab_value(path, name, value)


def _flatten_matlab_value(path: Path, name: str, value: Any) -> _NamedArrays:
    if not isinstance(value, np.ndarray):
        return
    if value.dtype.names:
        for key in value.dtype.names:
            yield from _flatten_matlab_value(path, f"{name}/{key}", value[key])
    elif value.dtype.kind != "O":
        yield name, _squeeze_matlab_array(StoredArray.from_array(path, value))
    elif value.size == 1:
        yield from _flatten_matlab_value(path, name, value.item())
    elif len({(np.shape(cell), np.asarray(cell).dtype.kind) for cell in value.flat}) == 1:
        # Stack cells of equal shape, or one field of a struct array, along a last axis, as `cat` does.
        stacked = np.stack([np.squeeze(cell) for cell in value.flat], axis=-1)
        if stacked.dtype.kind != "O":
            yield from _flatten_matlab_value(path, name, stacked)


def _squeeze_matlab_array(array: StoredArray) -> StoredArray:
    """Drop the singleton axes that MATLAB gives to vectors and scalars."""
    if array.ndim > 2 or 1 not in array.shape:
        return replace(array, column_major=True)
    shape, read_all = tuple(length for length in array.shape if length != 1), cache(array.read)
    return replace(array, shape=shape, read_index=lambda at: read_all().squeeze()[at], column_major=True)
