"""The files that runs are kept in. Nothing in them is evaluated, or unpickled freely."""

import zipfile
from pathlib import Path

from devtest.dumps.entries import Run
from devtest.dumps.formats import arrays, pickles, recording, safetensors
from devtest.errors import UsageError


def read_run(path: Path) -> Run:
    """List what a folder or a file holds. The values stay on disk until they are compared."""
    try:
        return _read_folder(path) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except UsageError:
        raise
    except Exception as error:  # What a parser raises for damage has no bounds.
        raise UsageError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def _read_folder(folder: Path) -> Run:
    if indexes := recording.indexes_in(folder):
        return recording.read(indexes)
    if files := sorted(folder.glob("*name=*.pt")):
        return pickles.read_sglang(files)
    if files := sorted(folder.glob("*.safetensors")):
        return safetensors.read(files)
    inside = sorted(path.name for path in folder.iterdir())
    raise UsageError(
        f"{folder} holds no recording, SGLang dump or safetensors file."
        + (f" Name something inside it, such as {inside[0]}." if inside else " It is empty.")
    )


def _read_file(path: Path) -> Run:
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"\x93NUMPY"):
        return arrays.read_npy(path)
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            is_npz = all(name.endswith(".npy") for name in archive.namelist())
        return arrays.read_npz(path) if is_npz else pickles.read(path)
    if start[8:] == b"{":
        return safetensors.read([path])
    if start.startswith(b"\x80"):
        return pickles.read(path)
    raise UsageError(
        f"{path} is not a whole safetensors, npz, npy or torch.save file. "
        "For a recording, name its folder."
    )
