"""State dicts and SGLang's dumps, which torch's restricted unpickler reads."""

import contextlib
import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from devtest.dumps.entries import UNNAMED, Entry, Key, Run, Unreadable, Value, numbered, value_of
from devtest.dumps.formats.archives import start_of
from devtest.dumps.leaves import leaves
from devtest.dumps.sources import InFile
from devtest.errors import UsageError

_SEPARATOR = re.compile(r"___(?=[^\W_](?:(?!___)\w)*=)")
# Tags that say where a value was dumped, and not which value it is.
_WHEREABOUTS = re.compile(r"(pp|tp|dp|cp|ep|moe_\w+|attn_\w+)_rank")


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
        step, rank, index = (int(tags.pop(tag, 0)) for tag in ("step", "rank", "dump_index"))
        name = tags.pop("name")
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
    with contextlib.suppress(UsageError, LookupError, zipfile.BadZipFile):
        starts = _starts_of_members(path)
        outline = pick(_load(path, map_location="meta"))
        return [(where, _in_place(leaf, path, starts)) for where, leaf in leaves(outline, name)]
    content = pick(_load(path, map_location="cpu"))
    return [(where, value_of(leaf)) for where, leaf in leaves(content, name)]


def _starts_of_members(path: Path) -> set[int]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith("/byteorder") and archive.read(name) != b"little":
                raise LookupError
        return set(filter(None, (start_of(member, file) for member in archive.infolist())))


def _in_place(leaf: Any, path: Path, starts: set[int]) -> Value:
    if not isinstance(leaf, torch.Tensor):
        return value_of(leaf)
    is_plain = leaf.layout is torch.strided and not (leaf.is_conj() or leaf.is_neg())
    # torch works the offset out, which is wrong for an archive that another tool has rewritten.
    start = getattr(leaf.untyped_storage(), "_checkpoint_offset", 0) if is_plain else 0
    if start not in starts or leaf.is_quantized or leaf.is_nested:
        raise LookupError
    offset = start + int(leaf.storage_offset()) * leaf.itemsize
    return InFile(tuple(leaf.shape), leaf.dtype, path, offset, leaf.stride())


def _load(path: Path, map_location: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location, weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        # torch's own message recommends unpickling freely.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(
                f"{path} holds a {refused[1]}, and loading that could run code. "
                "Save tensors, numbers and text only, as state_dict() gives."
            ) from None
        raise UsageError(f"{path} is damaged, or was not written by torch.save.") from None
