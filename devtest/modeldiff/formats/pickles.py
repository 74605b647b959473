"""State dicts and SGLang's dumps, which torch's restricted unpickler reads."""

import contextlib
import io
import math
import mmap
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, cast

import torch

from devtest._base.parsing import excerpt
from devtest.errors import UsageError
from devtest.modeldiff.entries import (
    UNNAMED,
    Entry,
    Key,
    Run,
    Unreadable,
    Value,
    numbered,
    value_of,
)
from devtest.modeldiff.formats import pickle_scan
from devtest.modeldiff.formats.archives import checked_members, open_archive, start_of
from devtest.modeldiff.formats.pickle_scan import PickleScan
from devtest.modeldiff.formats.validation import (
    LOADED_BYTES,
    STREAMED_BYTES,
    checked_shape,
    damaged,
    first_bytes,
    require_plausible_size,
)
from devtest.modeldiff.leaves import leaves
from devtest.modeldiff.sources import InFile, InMemory, Sparse

_SEPARATOR = re.compile(r"___(?=[^\W_](?:(?!___)\w)*=)")
# Tags that say where a value was dumped, and not which value it is.
_WHEREABOUTS = re.compile(r"(pp|tp|dp|cp|ep|moe_\w+|attn_\w+)_rank")
# The old format is five pickles in a row. The first is this number, and the fourth the content.
_MAGIC_NUMBER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:-1]
_PICKLES_IN_OLD_FORMAT = 5
_SMALL_PICKLE = 2**18


def read(path: Path) -> Run:
    if "name" in _tags_of(path):
        return read_sglang([path])
    found = _values_in(path, lambda content: content, "")
    entries = (Entry(Key(name or UNNAMED, rank=0), value) for name, value in found)
    return Run(numbered(entries), is_ordered=False)


def read_sglang(paths: Sequence[Path]) -> Run:
    """Read files named as ``step=0___rank=0___dump_index=1___name=x.pt`` is."""
    dumps = []
    for path in paths:
        tags = _tags_of(path)
        try:
            step, rank, index = (int(tags.pop(tag, 0)) for tag in ("step", "rank", "dump_index"))
            name = tags.pop("name")
        except (KeyError, ValueError):
            raise UsageError(
                f"{path} is not named as SGLang's dumps are. Rename it to the likes of "
                "step=0___rank=0___dump_index=1___name=x.pt, or to a name without `name=`."
            ) from None
        if tags.get("recompute_status") == "disabled":
            del tags["recompute_status"]
        kept = tuple(sorted(tag for tag in tags.items() if not _WHEREABOUTS.fullmatch(tag[0])))
        try:
            found = _values_in(path, _dumped_value, name)
        except UsageError as error:
            found = [(name, Unreadable(str(error)))]
        entries = [Entry(Key(leaf, step, kept, rank=rank), value) for leaf, value in found]
        dumps.append(((step, index, rank), entries))
    dumps.sort(key=lambda dump: dump[0])
    return Run(numbered(entry for _, entries in dumps for entry in entries), is_ordered=True)


def _tags_of(path: Path) -> dict[str, str]:
    return dict(part.split("=", 1) for part in _SEPARATOR.split(path.stem) if "=" in part)


def _dumped_value(content: Any) -> Any:
    return content["value"] if isinstance(content, dict) and "value" in content else content


def _values_in(path: Path, pick: Callable[[Any], Any], name: str) -> list[tuple[str, Value]]:
    """Point to the tensors where they lie in the file, or load them if they are not plain."""
    is_archive = first_bytes(path).startswith(b"PK")
    scan, members = _scan_archive(path) if is_archive else (_scan_old_format(path), {})

    def load(device: str) -> list[tuple[str, Any]]:
        return _checked_leaves(pick(_load(path, device)), name, path, scan.most_values)

    if members:
        with contextlib.suppress(_NotInPlace):
            return [(where, _in_place(leaf, where, path, members)) for where, leaf in load("meta")]
    return [(where, _in_memory(leaf, where, path)) for where, leaf in load("cpu")]


class _NotInPlace(Exception):
    """A file's tensors cannot be read where they lie, so it has to be loaded whole."""


def _scan_archive(path: Path) -> tuple[PickleScan, dict[int, int]]:
    """Check a file. Also return the size of each member that can be read in place, by offset."""
    with path.open("rb") as file, open_archive(path) as archive:
        members = checked_members(archive, path, LOADED_BYTES)
        scan = PickleScan(path, capacity=sum(member.file_size for member in members))
        named = {member.filename.partition("/")[2]: member for member in members}
        if "constants.pkl" in named:
            raise UsageError(
                f"{path} is a TorchScript module, and loading that could run code. "
                "Save its state_dict() with torch.save."
            )
        if "data.pkl" not in named:
            raise UsageError(f"{path} is a zip archive that torch.save did not write. Unpack it.")
        size, remedy = named["data.pkl"].file_size, "Save it without compression."
        require_plausible_size(path, "its pickle", size, _SMALL_PICKLE, remedy)
        try:
            scan.follow(io.BytesIO(_content(archive, named["data.pkl"])))
            if "byteorder" in named and _content(archive, named["byteorder"]) != b"little":
                return scan, {}
            starts = {start_of(member, file): member.file_size for member in members}
        except (EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise damaged(path, error) from None
    return scan, {start: size for start, size in starts.items() if start}


def _content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        return stream.read(member.file_size)  # Without a size, zipfile expands all that is there.


def _scan_old_format(path: Path) -> PickleScan:
    if _MAGIC_NUMBER not in first_bytes(path):
        raise UsageError(
            f"{path} was not written by torch.save, and a plain pickle is never loaded. "
            "Save the tensors with torch.save."
        )
    scan = PickleScan(path, capacity=path.stat().st_size)
    # Unlike a file, a map does not allocate the length that a damaged pickle asks to read.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for _ in range(_PICKLES_IN_OLD_FORMAT):
            scan.follow(cast(IO[bytes], data))
    return scan


def _checked_leaves(content: Any, name: str, path: Path, most_values: int) -> list[tuple[str, Any]]:
    """List the leaves, unless cycles, long keys or expanded tensors make too much of them."""

    def spend(where: str, depth: int) -> None:
        nonlocal most_values
        most_values -= 1 + len(where) // pickle_scan.CHARACTERS_PER_VALUE
        if most_values < 0:
            raise pickle_scan.shared_too_often(path)
        if depth > pickle_scan.DEEPEST:
            raise pickle_scan.nested_too_deep(path)

    found = list(leaves(content, name, on_visit=spend))
    tensors = [(where, leaf) for where, leaf in found if isinstance(leaf, torch.Tensor)]
    sizes = [(_dense_size(tensor, where, path), where) for where, tensor in tensors]
    if sizes:
        largest = excerpt(max(sizes)[1] or UNNAMED)
        require_plausible_size(
            path,
            f"its expanded, repeated or sparse tensors, of which {largest} is the largest,",
            sum(size for size, _ in sizes),
            STREAMED_BYTES,
            "Save them as they were before expanding, or their indices and values.",
        )
    return found


def _dense_size(tensor: torch.Tensor, name: str, path: Path) -> int:
    if tensor.is_nested and tensor.is_meta:
        raise _NotInPlace
    if tensor.is_nested:
        parts = [part.shape for part in tensor.unbind()]
        shape = (len(parts), *map(max, zip(*parts, strict=True)))
    else:
        shape = checked_shape(tensor.shape, name, path)
    return math.prod(shape) * tensor.itemsize


def _in_place(leaf: Any, name: str, path: Path, members: dict[int, int]) -> Value:
    if torch.is_storage(leaf):  # On the meta device its text has no values.
        raise _NotInPlace
    if not isinstance(leaf, torch.Tensor):
        return value_of(leaf)
    is_plain = leaf.layout is torch.strided and not (leaf.is_conj() or leaf.is_neg())
    # torch works the offset out, which is wrong for an archive that another tool has rewritten.
    start = getattr(leaf.untyped_storage(), "_checkpoint_offset", 0) if is_plain else 0
    if start not in members or leaf.is_quantized or leaf.is_nested:
        raise _NotInPlace
    first = int(leaf.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(leaf.shape, leaf.stride(), strict=True))
    if leaf.numel() and (first + reach + 1) * leaf.itemsize > members[start]:
        raise _NotInPlace  # The member may be the wrong one, so torch is left to judge.
    return InFile(tuple(leaf.shape), leaf.dtype, path, start + first * leaf.itemsize, leaf.stride())


def _in_memory(leaf: Any, name: str, path: Path) -> Value:
    """Keep expanded and sparse tensors as they are, since their dense form may be large."""
    if isinstance(leaf, torch.Tensor) and leaf.is_meta:
        raise UsageError(f"{path} has no values for {excerpt(name)}, which is a meta tensor.")
    if type(leaf) not in (torch.Tensor, torch.nn.Parameter) or leaf.is_nested or leaf.is_quantized:
        return value_of(leaf)
    if leaf.layout is torch.strided:
        return InMemory.of(leaf.detach())
    try:
        return Sparse(tuple(leaf.shape), leaf.dtype, _checked_sparse(leaf.detach()))
    except RuntimeError as error:
        raise damaged(path, f"the sparse tensor {excerpt(name)} is invalid: {error}") from None


def _checked_sparse(tensor: torch.Tensor) -> Any:
    """torch.load does not check the indices, and one that is out of range corrupts memory."""
    if tensor.layout is torch.sparse_coo:
        parts = tensor._indices(), tensor._values(), tensor.shape
        return torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    else:
        indices = tensor.ccol_indices(), tensor.row_indices()
    checked = torch.sparse_compressed_tensor(
        *indices, tensor.values(), tensor.shape, layout=tensor.layout, check_invariants=True
    )
    return checked.to_sparse_coo().coalesce()


def _load(path: Path, device: str) -> Any:
    try:
        with (
            path.open("rb") as file,  # Given a name, torch would choose the format by its suffix.
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, device, weights_only=True, mmap=False)
    except Exception as error:  # A damaged pickle can raise anything.
        if device == "meta":
            raise _NotInPlace from None
        raise _refusal(path, error) from None


def _refusal(path: Path, error: Exception) -> UsageError:
    """Give the cause of torch's error, without its advice to unpickle freely."""
    text = str(error.__context__ if isinstance(error, pickle.UnpicklingError) else error)
    if refused := re.search(r"GLOBAL (\S+)|must be imported to load (.+)", text):
        kind = f"a {refused[1]}" if refused[1] else refused[2]
        return UsageError(
            f"{path} holds {kind:.200}, and loading that could run code. "
            "Save plain tensors, numbers and text only, as state_dict() gives."
        )
    if isinstance(error, pickle.UnpicklingError):
        return damaged(path, "its pickle is garbled")
    if "not resizable" in text:
        return damaged(path, "a tensor's shape and strides need more bytes than its storage has")
    return damaged(path, f"torch cannot load it: {text.partition(chr(10))[0].rstrip('.'):.200}")
