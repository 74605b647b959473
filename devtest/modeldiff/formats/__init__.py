"""Reading a run from any supported file format. No code in a file is ever run."""

from pathlib import Path

import torch

from devtest.compare.host import OPAQUE_DTYPES
from devtest.errors import UsageError
from devtest.modeldiff.formats import numpy_files, recording, safetensors, torch_files
from devtest.modeldiff.formats.validation import damaged, first_bytes, open_archive
from devtest.modeldiff.saved_values import FunctionReader, SavedRun, SavedValue, TensorReader


def read_run(path: Path) -> SavedRun:
    """List the values in a folder or a file. Tensors stay on disk until they are compared."""
    try:
        run = _read_folder(path) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except UsageError:
        raise
    except Exception as error:  # A parser may raise any type of exception for a damaged file.
        raise damaged(path, f"{type(error).__name__}: {error!s:.200}") from None
    return run._replace(entries=list(map(_unpack_bits, run.entries)))


def _unpack_bits(entry: SavedValue) -> SavedValue:
    """View a tensor of packed bits as unsigned integers, since torch cannot compute on it."""
    value = entry.value
    if not (isinstance(value, TensorReader) and value.dtype in OPAQUE_DTYPES):
        return entry
    integers = torch.uint8 if value.dtype.itemsize == 1 else torch.uint16
    view = FunctionReader(value.shape, integers, lambda window: value.read(window).view(integers))
    return entry._replace(value=view)


def _read_folder(folder: Path) -> SavedRun:
    if indexes := recording.index_files(folder):
        return recording.read(indexes)
    if files := _glob(folder, "*name=*.pt"):
        return torch_files.read_sglang(files)
    if files := _glob(folder, "*.safetensors"):
        return safetensors.read(files)
    inside = sorted(path.name for path in folder.iterdir())
    raise UsageError(
        f"{folder} holds no recording, SGLang dump or safetensors file."
        + (f" Name something inside it, such as {inside[0]}." if inside else " It is empty.")
    )


def _glob(folder: Path, pattern: str) -> list[Path]:
    """Return the matching files, without the ``._*`` files in which macOS keeps attributes."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("._"))


def _read_file(path: Path) -> SavedRun:
    start = first_bytes(path)
    if start.startswith(b"\x93NUMPY"):
        return numpy_files.read_npy(path)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        with open_archive(path) as archive:
            is_pickle = any(name.endswith("/data.pkl") for name in archive.namelist())
        return torch_files.read(path) if is_pickle else numpy_files.read_npz(path)
    if start[8:9] == b"{":
        return safetensors.read([path])
    if start.startswith(b"\x80"):
        return torch_files.read(path)
    raise UsageError(
        f"{path} is not a complete safetensors, npz, npy or torch.save file. "
        "For a recording, name its folder."
    )
