"""The files that runs are kept in. Nothing in them is evaluated, or unpickled freely."""

from pathlib import Path

import torch

from devtest.errors import UsageError
from devtest.modeldiff.entries import Entry, Run
from devtest.modeldiff.formats import arrays, pickles, recording, safetensors
from devtest.modeldiff.formats.archives import open_archive
from devtest.modeldiff.formats.validation import damaged, first_bytes
from devtest.modeldiff.sources import Reinterpreted, Source

_PACKED = {dtype for name, dtype in recording.DTYPES.items() if name.startswith(("bits", "float4"))}


def read_run(path: Path) -> Run:
    """List what a folder or a file holds. The values stay on disk until they are compared."""
    try:
        run = _read_folder(path) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except UsageError:
        raise
    except Exception as error:  # What a parser raises for damage has no bounds.
        raise damaged(path, f"{type(error).__name__}: {error!s:.200}") from None
    return run._replace(entries=list(map(_comparable, run.entries)))


def _comparable(entry: Entry) -> Entry:
    """Give a tensor of packed bits, which torch cannot turn into numbers, as unsigned integers."""
    value = entry.value
    if not (isinstance(value, Source) and value.dtype in _PACKED):
        return entry
    integers = torch.uint8 if value.dtype.itemsize == 1 else torch.uint16
    return entry._replace(value=Reinterpreted(value.shape, integers, value))


def _read_folder(folder: Path) -> Run:
    if indexes := recording.indexes_in(folder):
        return recording.read(indexes)
    if files := _files(folder, "*name=*.pt"):
        return pickles.read_sglang(files)
    if files := _files(folder, "*.safetensors"):
        return safetensors.read(files)
    inside = sorted(path.name for path in folder.iterdir())
    raise UsageError(
        f"{folder} holds no recording, SGLang dump or safetensors file."
        + (f" Name something inside it, such as {inside[0]}." if inside else " It is empty.")
    )


def _files(folder: Path, pattern: str) -> list[Path]:
    """When macOS copies a file, it may put its attributes in a file whose name starts with `._`."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("._"))


def _read_file(path: Path) -> Run:
    start = first_bytes(path)
    if start.startswith(b"\x93NUMPY"):
        return arrays.read_npy(path)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        with open_archive(path) as archive:
            is_pickle = any(name.endswith("/data.pkl") for name in archive.namelist())
        return pickles.read(path) if is_pickle else arrays.read_npz(path)
    if start[8:9] == b"{":
        return safetensors.read([path])
    if start.startswith(b"\x80"):
        return pickles.read(path)
    raise UsageError(
        f"{path} is not a whole safetensors, npz, npy or torch.save file. "
        "For a recording, name its folder."
    )
