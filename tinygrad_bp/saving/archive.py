"""The `.npz` container: a format number, a JSON description and arrays. See docs/saving.md."""

import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from .atomic import Path, replacing

FORMAT = 2
MAX_BYTES, MAX_DESCRIPTION = 2**32, 2**24


class TooLarge(ValueError):
    """A model is past the limits of a file."""


def write(path: Path, description: Any, arrays: Mapping[str, Any]) -> None:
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
    """Reads a model file, and believes no size in it that the file's own length does not bear out."""

    def __init__(self, file: BinaryIO) -> None:
        import json
        import zipfile

        self.name = repr(os.fspath(file.name))
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise ValueError(f"{self.name} is too large: {size:,} bytes, and a model file's limit is 4 GiB.")
        foreign = ValueError(f"{self.name} is not a model file written by bp.save.")
        if not b"PK\3\4".startswith(file.read(4)):
            raise foreign
        try:
            self.archive = zipfile.ZipFile(file)
        except Exception as error:  # zipfile has no one class for bad input.
            raise self.damaged(error) from error
        if "__format__.npy" not in self.archive.namelist():
            foreign.args = (f"{foreign} For plain arrays, use model.load_state_dict(np.load(path)).",)
            raise foreign
        unpacked = sum(entry.file_size for entry in self.archive.infolist())
        if unpacked > min(MAX_BYTES, 4 * size + 2**24):
            raise ValueError(f"{self.name} is too large: its {size:,} bytes claim to unpack to {unpacked:,}.")
        version = self.array("__format__", "iu")
        if version.ndim or version < 1:
            raise self.damaged("its format number makes no sense")
        if version > FORMAT:
            raise ValueError(
                f"{self.name} has format {version}, which is newer than the format {FORMAT} that this "
                "version reads. Upgrade tinygrad_bp."
            )
        self.format = int(version)
        text = self.array("__parts__", "S")
        if text.nbytes > MAX_DESCRIPTION:
            raise ValueError(f"{self.name} is too large: its description is over the limit of 16 MiB.")
        try:
            self.description = json.loads(text.item())
        except (ValueError, RecursionError) as error:
            raise self.damaged(error) from error

    def array(self, name: str, kinds: str) -> np.ndarray:
        """The array of this name, which must have one of these kinds of dtype."""
        try:
            info = self.archive.getinfo(f"{name}.npy")
            if info.compress_type not in (0, 8):  # Stored or deflated: others unpack with no bound.
                raise ValueError("unknown compression")
            with self.archive.open(info) as entry:
                if np.lib.format.read_magic(entry) != (1, 0):
                    raise ValueError("unknown array layout")
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(entry)
                size = info.file_size - entry.tell()
                if dtype.kind not in kinds or math.prod(shape) * dtype.itemsize != size:
                    raise ValueError(f"{size:,} bytes are declared as {dtype} of shape {shape}")
                array = np.empty(size, np.uint8)
                for start in range(0, size, 2**18):  # In pieces, to need the memory only once.
                    array.data[start : start + 2**18] = entry.read(2**18)
            array = array.view(dtype).reshape(shape, order="F" if fortran else "C")
            return array.astype(dtype.newbyteorder("="), copy=False)
        except MemoryError:
            raise
        except Exception as error:
            raise self.damaged(f"{name}: {error}") from error

    def damaged(self, why: Any) -> ValueError:
        return ValueError(f"{self.name} is cut off or damaged ({why}). Copy or save it again.")
