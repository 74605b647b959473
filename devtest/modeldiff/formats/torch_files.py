"""Reading the files of ``torch.save``: state dicts, and the dumps of SGLang.

They are loaded with torch's restricted unpickler, which runs no foreign code but has no limit on
time or memory: it allocates any size that it is told to, and takes exponential time to hash a key
that is built from shared tuples. So ``_PickleScanner`` checks each pickle's instructions first.
"""

import contextlib
import dataclasses
import io
import math
import mmap
import pickle
import pickletools
import re
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, cast

import torch

from devtest._base.parsing import excerpt
from devtest._compat import torch_tensors
from devtest.errors import UsageError
from devtest.modeldiff import saved_values
from devtest.modeldiff.formats import validation
from devtest.modeldiff.formats.validation import check_expansion, checked_shape, damaged
from devtest.modeldiff.saved_values import DEFAULT_NAME, SavedRun, SavedValue, Value, ValueKey
from devtest.tensors import tree

_TAG_SEPARATOR = re.compile(r"___(?=[^\W_](?:(?!___)\w)*=)")
# These tags say which process dumped a value, so they are not part of its identity.
_PROCESS_TAG = re.compile(r"(pp|tp|dp|cp|ep|moe_\w+|attn_\w+)_rank")
# The old format is five pickles in a row. The first is this number, and the fourth the content.
_MAGIC_NUMBER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:-1]
_PICKLES_IN_OLD_FORMAT = 5
_PICKLE_ALLOWANCE = 2**18
"""How many bytes even a tiny compressed pickle may expand to."""

_MAX_DEPTH = 200
_CHARACTERS_PER_VALUE = 256
"""A long string counts as several values, one for every so many characters."""
_BASE_REPEATS, _REPEATS_PER_VALUE = 50_000, 8
"""How many values a pickle may repeat by sharing: a fixed number, plus some per stored value."""
_SAVE_FLAT = "Save a flat dict of tensors, as state_dict() gives."

_MUTATING_OPCODES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "BUILD"}
_SUPPORTED_OPCODES = _MUTATING_OPCODES | {
    *("PROTO", "STOP", "MARK", "BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET"),
    *("GLOBAL", "REDUCE", "NEWOBJ", "BINPERSID", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
    *("EMPTY_TUPLE", "EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "NONE", "NEWTRUE", "NEWFALSE"),
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINSTRING"),
}
"""The instructions that torch's restricted unpickler knows."""
_ALLOCATOR = re.compile(r"\w+ bytearray|torch(\.(cuda|sparse|storage))* \w*(Tensor|Storage)")


def read(path: Path) -> SavedRun:
    if "name" in _tags_in_name(path):
        return read_sglang([path])
    found = _read_values(path, "", is_sglang=False)
    return saved_values.unordered_run((name or DEFAULT_NAME, value) for name, value in found)


def read_sglang(paths: Sequence[Path]) -> SavedRun:
    """Read files with names such as ``step=0___rank=0___dump_index=1___name=x.pt``."""
    dumps: list[tuple[tuple[int, int, int], SavedValue]] = []
    for path in paths:
        tags = _tags_in_name(path)
        try:
            step, rank, index = (int(tags.pop(tag, 0)) for tag in ("step", "rank", "dump_index"))
            name = tags.pop("name")
        except (KeyError, ValueError):
            raise UsageError(
                f"{path} is not named as SGLang's dumps are. Give it a name such as "
                "step=0___rank=0___dump_index=1___name=x.pt, or one without `name=`."
            ) from None
        if tags.get("recompute_status") == "disabled":
            del tags["recompute_status"]
        kept = tuple(sorted(tag for tag in tags.items() if not _PROCESS_TAG.fullmatch(tag[0])))
        try:
            found = _read_values(path, name, is_sglang=True)
        except UsageError as error:
            found = [(name, saved_values.Unreadable(str(error)))]
        for leaf, value in found:
            key = ValueKey(leaf, step, kept, rank=rank)
            dumps.append(((step, index, rank), SavedValue(key, value)))
    dumps.sort(key=lambda dump: dump[0])
    return SavedRun([entry for _, entry in dumps], is_ordered=True)


def _tags_in_name(path: Path) -> dict[str, str]:
    return dict(part.split("=", 1) for part in _TAG_SEPARATOR.split(path.stem) if "=" in part)


def _read_values(path: Path, name: str, is_sglang: bool) -> list[tuple[str, Value]]:
    """Return a file's values. Plain tensors are read in place, and any others are loaded whole."""
    is_archive = validation.first_bytes(path).startswith(b"PK")
    scanner, members = _scan_archive(path) if is_archive else (_scan_old_format(path), {})

    def load(device: str) -> list[tuple[str, Any]]:
        content = _load(path, device)
        if is_sglang and isinstance(content, dict):
            content = content.get("value", content)
        return _checked_leaves(content, name, path, scanner.max_values)

    if members:
        with contextlib.suppress(_NotInPlace):
            return [(where, _value_in_file(leaf, path, members)) for where, leaf in load("meta")]
    return [(where, _value_in_memory(leaf, where, path)) for where, leaf in load("cpu")]


class _NotInPlace(Exception):
    """A file's tensors cannot be read in place, so the file has to be loaded whole."""


def _checked_leaves(content: Any, name: str, path: Path, max_values: int) -> list[tuple[str, Any]]:
    """List the leaves, or raise if sharing, long keys or expanded tensors make them too large."""

    def count_node(keys: tree.KeyPath) -> None:
        nonlocal max_values
        max_values -= 1 + len(saved_values.dotted_name(name, keys)) // _CHARACTERS_PER_VALUE
        if max_values < 0:
            raise _sharing_error(path)
        if len(keys) > _MAX_DEPTH:
            raise _nesting_error(path)

    leaves = tree.leaves_with_paths(content, tree.all_children, count_node)
    found = [(saved_values.dotted_name(name, keys), leaf) for keys, leaf in leaves]
    tensors = [(where, leaf) for where, leaf in found if isinstance(leaf, torch.Tensor)]
    sizes = [(_dense_size(tensor, where, path), where) for where, tensor in tensors]
    if sizes:
        largest = excerpt(max(sizes)[1] or DEFAULT_NAME)
        what = f"its expanded, repeated or sparse tensors, of which {largest} is the largest,"
        remedy = "Save them as they were before expanding, or their indices and values."
        total = sum(size for size, _ in sizes)
        check_expansion(path, what, total, validation.STREAMED_ALLOWANCE, remedy)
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


def _value_in_file(leaf: Any, path: Path, members: dict[int, int]) -> Value:
    """Convert a leaf that was loaded on the meta device. ``members`` maps offsets to sizes."""
    if torch.is_storage(leaf):  # On the meta device, its repr would have no values.
        raise _NotInPlace
    if not isinstance(leaf, torch.Tensor):
        return saved_values.to_value(leaf)
    is_plain = leaf.layout is torch.strided and not (leaf.is_conj() or leaf.is_neg())
    # torch computes the offset, and gets it wrong if another tool has rewritten the archive.
    start = torch_tensors.checkpoint_offset(leaf) if is_plain else 0
    if start not in members or leaf.is_quantized or leaf.is_nested:
        raise _NotInPlace
    first = int(leaf.storage_offset())
    span = sum((size - 1) * step for size, step in zip(leaf.shape, leaf.stride(), strict=True))
    if leaf.numel() and (first + span + 1) * leaf.itemsize > members[start]:
        raise _NotInPlace  # The offset may be wrong, so leave the check to torch.load.
    offset = start + first * leaf.itemsize
    return saved_values.FileReader(tuple(leaf.shape), leaf.dtype, path, offset, leaf.stride())


def _value_in_memory(leaf: Any, name: str, path: Path) -> Value:
    """Convert a leaf that was loaded whole.

    An expanded or sparse tensor is made dense one window at a time, since it may be large.
    """
    if isinstance(leaf, torch.Tensor) and leaf.is_meta:
        raise UsageError(f"{path} has no values for {excerpt(name)}, which is a meta tensor.")
    if type(leaf) not in (torch.Tensor, torch.nn.Parameter) or leaf.is_nested or leaf.is_quantized:
        return saved_values.to_value(leaf)
    if leaf.layout is torch.strided:
        return saved_values.memory_reader(leaf.detach())
    try:
        sparse = _checked_sparse(leaf.detach()).to_sparse_coo().coalesce()
    except RuntimeError as error:
        raise damaged(path, f"the sparse tensor {excerpt(name)} is invalid: {error}") from None

    def read_dense(window: saved_values.Window) -> torch.Tensor:
        part: torch.Tensor = sparse
        for dim, cut in enumerate(window):
            part = part.narrow_copy(dim, cut.start, cut.stop - cut.start)
        return part.to_dense()

    return saved_values.FunctionReader(tuple(leaf.shape), leaf.dtype, read_dense)


def _checked_sparse(tensor: torch.Tensor) -> torch.Tensor:
    """Check a sparse tensor's indices. torch.load does not, and bad ones corrupt memory."""
    if tensor.layout is torch.sparse_coo:
        parts = *torch_tensors.coo_entries(tensor), tensor.shape
        return torch.sparse_coo_tensor(*parts, check_invariants=True)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    else:
        indices = tensor.ccol_indices(), tensor.row_indices()
    return torch.sparse_compressed_tensor(
        *indices, tensor.values(), tensor.shape, layout=tensor.layout, check_invariants=True
    )


def _load(path: Path, device: str) -> Any:
    try:
        # Given a name instead of an open file, torch would choose the format by its suffix.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, device, weights_only=True, mmap=False)
    except Exception as error:  # A damaged pickle can raise anything.
        if device == "meta":
            raise _NotInPlace from None
        raise _load_error(path, error) from None


def _load_error(path: Path, error: Exception) -> UsageError:
    """Explain an error of ``torch.load``, without its advice to use ``weights_only=False``."""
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


@dataclasses.dataclass(slots=True)
class _StackItem:
    """What is known about an object on the unpickler's stack."""

    literal: Any = None
    """A number, a string, a global's name, or a tuple of such literals."""
    size: int = 1
    """The number of values in it, counting a shared one each time that it appears."""
    depth: int = 0


def _sharing_error(path: Path) -> UsageError:
    problem = "shares lists, dicts or text so often that it would expand to far more than it stores"
    return UsageError(f"{path} {problem}. {_SAVE_FLAT}")


def _nesting_error(path: Path) -> UsageError:
    return UsageError(f"{path} is nested more than {_MAX_DEPTH} levels deep. {_SAVE_FLAT}")


class _PickleScanner:
    """Simulates the unpickler's stack, and raises ``UsageError`` if a pickle is unsafe to load.

    ``capacity`` is the largest number of bytes that a storage in this file can have.
    """

    def __init__(self, path: Path, capacity: int) -> None:
        self._path, self._capacity = path, capacity
        self._values = self._repeated = 0

    @property
    def max_values(self) -> int:
        """The number of values that the pickles scanned so far may expand to."""
        return _BASE_REPEATS + _REPEATS_PER_VALUE * self._values

    def scan(self, stream: IO[bytes]) -> None:
        """Check the pickle that starts at the stream's position, and stop at its end."""
        try:
            self._simulate(stream)
        except (ValueError, LookupError) as error:
            cause = f": {error!s:.100}" if isinstance(error, ValueError) else ""
            raise damaged(self._path, f"its pickle is cut short or garbled{cause}") from None

    def _simulate(self, stream: IO[bytes]) -> None:
        frames: list[list[_StackItem]] = [[]]
        memo: dict[Any, _StackItem] = {}
        protocol: Any = None  # Protocols 0 and 1 do not declare themselves.
        for opcode, argument, _ in pickletools.genops(stream):
            name = opcode.name
            if name not in _SUPPORTED_OPCODES:
                raise self._unsupported(name, protocol)
            if name == "PROTO":
                protocol = argument
            elif name == "MARK":
                frames.append([])
            elif name in ("BINPUT", "LONG_BINPUT"):
                memo[argument] = frames[-1][-1]
            elif name in ("BINGET", "LONG_BINGET"):
                frames[-1].append(memo[argument])
                self._repeated += memo[argument].size
                if self._repeated > self.max_values:
                    raise _sharing_error(self._path)
            elif not opcode.stack_before:
                size = 1 + (len(argument) // _CHARACTERS_PER_VALUE if type(argument) is str else 0)
                frames[-1].append(_StackItem(argument, size))
                self._values += size
            else:
                self._combine(opcode, frames)

    def _combine(self, opcode: pickletools.OpcodeInfo, frames: list[list[_StackItem]]) -> None:
        """Simulate an instruction that makes an object from others, or adds them to one."""
        name = opcode.name
        if pickletools.markobject in opcode.stack_before:
            parts = frames.pop()
        else:
            count = len(opcode.stack_before) - (name in _MUTATING_OPCODES)
            parts = [frames[-1].pop() for _ in range(count)][::-1]
        if name not in _MUTATING_OPCODES:
            literal = tuple(part.literal for part in parts) if name.startswith("TUPLE") else None
            frames[-1].append(_StackItem(literal))
            self._values += 1
        if name in ("REDUCE", "NEWOBJ"):
            self._check_call(parts[0].literal, parts[1].literal)
        elif name == "BINPERSID":
            self._check_storage(parts[0].literal)
        whole = frames[-1][-1]
        for part in parts:
            whole.size += part.size
            whole.depth = max(whole.depth, part.depth + 1)
        if whole.depth > _MAX_DEPTH:
            raise _nesting_error(self._path)

    def _check_call(self, function: Any, arguments: Any) -> None:
        """Refuse calls that can allocate any amount of memory. torch.save never writes them."""
        if not isinstance(function, str):
            return
        is_tuple = isinstance(arguments, tuple)
        if function == "_codecs encode":
            is_safe = is_tuple and arguments[1:] in (("latin1",), ("latin-1",))
        else:
            takes_size = not is_tuple or any(type(argument) is int for argument in arguments)
            is_safe = not (takes_size and _ALLOCATOR.fullmatch(function))
        if not is_safe:
            call = function.replace(" ", ".")
            raise damaged(self._path, f"it calls {call} to make data that is not in the file")

    def _check_storage(self, identity: Any) -> None:
        if isinstance(identity, tuple) and len(identity) > 4 and type(identity[4]) is int:
            length = identity[4]
            if not 0 <= length <= self._capacity:
                cause = f"it declares a storage of {length:,} elements, which it cannot hold"
                raise damaged(self._path, cause)

    def _unsupported(self, instruction: str, protocol: object) -> UsageError:
        if protocol in (None, 3, 4, 5):
            return UsageError(
                f"{self._path} was saved with pickle protocol {protocol or '0 or 1'}, which torch "
                "cannot load safely. Save it with torch.save, without `pickle_protocol`."
            )
        if instruction == "LONG4":
            return UsageError(
                f"{self._path} holds an integer of more than 255 bytes, which torch cannot load "
                "safely. Save it as text."
            )
        return damaged(self._path, f"its pickle has the unexpected instruction {instruction}")


def _scan_archive(path: Path) -> tuple[_PickleScanner, dict[int, int]]:
    """Check a file in torch's zip format.

    Return the scanner, and a map from offset to size for the members that can be read in place.
    """
    with path.open("rb") as file, validation.open_archive(path) as archive:
        members = validation.checked_members(archive, path, validation.LOADED_ALLOWANCE)
        scanner = _PickleScanner(path, capacity=sum(member.file_size for member in members))
        named = {member.filename.partition("/")[2]: member for member in members}
        if "constants.pkl" in named:
            raise UsageError(
                f"{path} is a TorchScript module, and loading that could run code. "
                "Save its state_dict() with torch.save."
            )
        if "data.pkl" not in named:
            raise UsageError(f"{path} is a zip archive that torch.save did not write. Unpack it.")
        check_expansion(path, "its pickle", named["data.pkl"].file_size, _PICKLE_ALLOWANCE)
        try:
            scanner.scan(io.BytesIO(_read_member(archive, named["data.pkl"])))
            if "byteorder" in named and _read_member(archive, named["byteorder"]) != b"little":
                return scanner, {}
            starts = {validation.member_offset(each, file): each.file_size for each in members}
        except (EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise damaged(path, error) from None
    return scanner, {start: size for start, size in starts.items() if start}


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        return stream.read(member.file_size)  # Without a size, zipfile has no limit.


def _scan_old_format(path: Path) -> _PickleScanner:
    if _MAGIC_NUMBER not in validation.first_bytes(path):
        raise UsageError(
            f"{path} was not written by torch.save, and a plain pickle is never loaded. "
            "Save the tensors with torch.save."
        )
    scanner = _PickleScanner(path, capacity=path.stat().st_size)
    # Unlike a file, an mmap does not allocate the length that a damaged pickle asks to read.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for _ in range(_PICKLES_IN_OLD_FORMAT):
            scanner.scan(cast(IO[bytes], data))
    return scanner
