"""Reading a run from any supported file format. No code in a file is ever run."""

from collections import Counter
from pathlib import Path

import torch

from devtest.compare.host import OPAQUE_DTYPES
from devtest.errors import UsageError
from devtest.modeldiff.formats import array_files, recording, torch_files
from devtest.modeldiff.formats.validation import damaged, first_bytes, open_archive
from devtest.modeldiff.saved_values import FunctionReader, SavedRun, SavedValue, TensorReader, Value


def read_run(path: Path) -> SavedRun:
    """List the values in a folder or a file. Tensors stay on disk until they are compared.

    Repeated keys are made unique by setting their ``call`` to 0, 1, 2 and so on.
    """
    try:
        run = _read_folder(path) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except UsageError:
        raise
    except Exception as error:  # A parser may raise any type of exception for a damaged file.
        raise damaged(path, f"{type(error).__name__}: {error!s:.200}") from None
    calls: Counter[object] = Counter()
    for position, (key, value, placement) in enumerate(run.entries):
        numbered = key._replace(call=calls[key]) if key in calls else key
        run.entries[position] = SavedValue(numbered, _unpack_bits(value), placement)
        calls[key] += 1
    return run


def _unpack_bits(value: Value) -> Value:
    """View a tensor of packed bits as unsigned integers, since torch cannot compute on it."""
    if not (isinstance(value, TensorReader) and value.dtype in OPAQUE_DTYPES):
        return value
    integers = torch.uint8 if value.dtype.itemsize == 1 else torch.uint16
    return FunctionReader(value.shape, integers, lambda window: value.read(window).view(integers))


def _read_folder(folder: Path) -> SavedRun:
    if indexes := recording.index_files(folder):
        return recording.read(indexes)
    if files := _glob(folder, "*name=*.pt"):
        return torch_files.read_sglang(files)
    if files := _glob(folder, "*.safetensors"):
        return array_files.read_safetensors(files)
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
        return array_files.read_npy(path)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        with open_archive(path) as archive:
            is_pickle = any(name.endswith("/data.pkl") for name in archive.namelist())
        return torch_files.read(path) if is_pickle else array_files.read_npz(path)
    if start[8:9] == b"{":
        return array_files.read_safetensors([path])
    if start.startswith(b"\x80"):
        return torch_files.read(path)
    raise UsageError(
        f"{path} is not a complete safetensors, npz, npy or torch.save file. "
        "For a recording, name its folder."
    )
