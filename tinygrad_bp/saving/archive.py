"""Writes and reads a model file: a ZIP archive of a format number, a JSON description and `.npy` arrays.

The size limits are here too. They keep a small file from taking unbounded memory or time.
"""

import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from .. import nn
from ..autograd import Value
from .atomic import Path, replacing

FORMAT = 2
MAX_BYTES, MAX_DESCRIPTION = 2**32, 2**24
MAX_PARTS, MAX_DEPTH = 100_000, 100  # A model's "parts" are its Modules and Values.
Record = dict[str, Any]  # a JSON object in the description


class TooLarge(ValueError):
    """A model is past the limits of a file."""


def named_parts(model: nn.Module, subject: str = "This model") -> dict[str, nn.Module | Value]:
    """A model's Modules and Values under their `state_dict` names. `subject` starts any error message."""
    parts: dict[str, nn.Module | Value] = {"": model}
    for name, item in model._walk():
        if isinstance(item, Value) and item.op is not None:
            continue  # such as a remembered activation
        if name in parts:
            raise ValueError(f"{subject} has two parts that are both named {name!r}. Rename one.")
        parts[name] = item
        check_limits(len(parts), name, subject)
    return parts


def check_limits(count: int, name: str, subject: str) -> None:
    """Refuse too many parts, or one whose dotted `name` shows that it is nested too deep."""
    if count > MAX_PARTS or name.count(".") >= MAX_DEPTH:
        raise ValueError(
            f"{subject} is too large: the limits are {MAX_PARTS:,} layers and Values, "
            f"nested {MAX_DEPTH} deep."
        )


def dotted(prefix: str, key: object) -> str:
    """A name such as "encoder.weight". The model itself is named ""."""
    return f"{prefix}.{key}" if prefix else str(key)


def write(path: Path, description: Record, arrays: Mapping[str, np.ndarray]) -> None:
    import json
    import zipfile

    text = np.array(json.dumps(description, separators=(",", ":")).encode())
    arrays = {"__format__": np.array(FORMAT), "__parts__": text, **arrays}
    size = sum(array.nbytes + 3 * len(name) + 512 for name, array in arrays.items())
    if size > MAX_BYTES or text.nbytes > MAX_DESCRIPTION:
        raise TooLarge("This model is too large to save: the limits are 4 GiB, and 16 MiB of description.")
    # np.savez would take an array named "file" for its own argument.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=array.nbytes > 2**30) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


class Reader:
    """An open model file. Every size that it declares is checked against its real length."""

    def __init__(self, file: BinaryIO) -> None:
        self.name = repr(os.fspath(file.name))
        self._open(file)
        self.format = self._read_format()
        self.description = self._read_description()

    def _open(self, file: BinaryIO) -> None:
        import zipfile

        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise ValueError(f"{self.name} is too large: {size:,} bytes, and a model file's limit is 4 GiB.")
        not_a_model = f"{self.name} is not a model file written by bp.save."
        if not b"PK\3\4".startswith(file.read(4)):  # A file that ends inside this signature is cut off.
            raise ValueError(not_a_model)
        try:
            self._zip = zipfile.ZipFile(file)
        except Exception as error:  # zipfile raises many kinds of error for bad input.
            raise self.damaged(error) from error
        if "__format__.npy" not in self._zip.namelist():
            raise ValueError(f"{not_a_model} For plain arrays, use model.load_state_dict(np.load(path)).")
        unpacked = sum(entry.file_size for entry in self._zip.infolist())
        if unpacked > min(MAX_BYTES, 4 * size + 2**24):
            raise ValueError(f"{self.name} is too large: its {size:,} bytes claim to unpack to {unpacked:,}.")

    def _read_format(self) -> int:
        version = self.array("__format__", "iu")
        if version.ndim or version < 1:
            raise self.damaged("its format number makes no sense")
        if version > FORMAT:
            raise ValueError(
                f"{self.name} has format {version}, which is newer than the format {FORMAT} that this "
                "version reads. Upgrade tinygrad_bp."
            )
        return int(version)

    def _read_description(self) -> Record:
        import json

        text = self.array("__parts__", "S")
        if text.nbytes > MAX_DESCRIPTION:
            raise ValueError(f"{self.name} is too large: its description is over the limit of 16 MiB.")
        try:
            return json.loads(text.item())
        except (ValueError, RecursionError) as error:
            raise self.damaged(error) from error

    def array(self, name: str, kinds: str) -> np.ndarray:
        """The array of this name, which must have one of these kinds of dtype."""
        try:
            info = self._zip.getinfo(f"{name}.npy")
            if info.compress_type not in (0, 8):  # Stored or deflated: others unpack with no bound.
                raise ValueError("unknown compression")
            with self._zip.open(info) as entry:
                if np.lib.format.read_magic(entry) != (1, 0):
                    raise ValueError("unknown array layout")
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(entry)
                size = info.file_size - entry.tell()
                if dtype.kind not in kinds or math.prod(shape) * dtype.itemsize != size:
                    raise ValueError(f"{size:,} bytes are declared as {dtype} of shape {shape}")
                array = np.empty(size, np.uint8)
                for start in range(0, size, 2**18):  # In chunks, to avoid a second copy in memory.
                    array.data[start : start + 2**18] = entry.read(2**18)
            array = array.view(dtype).reshape(shape, order="F" if fortran else "C")
            return array.astype(dtype.newbyteorder("="), copy=False)
        except MemoryError:
            raise
        except Exception as error:
            raise self.damaged(f"{name}: {error}") from error

    def damaged(self, why: str | Exception) -> ValueError:
        return ValueError(f"{self.name} is cut off or damaged ({why}). Copy or save it again.")
