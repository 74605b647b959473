"""Checking a pickle's instructions before they are carried out.

torch's restricted unpickler runs no foreign code, but has no limit on time or memory. It hashes a
key that is built from shared tuples in exponential time, and allocates whatever size it is told to.
"""

import dataclasses
import pickletools
import re
from pathlib import Path
from typing import IO, Any

from devtest.errors import UsageError
from devtest.modeldiff.formats.validation import damaged

DEEPEST = 200
CHARACTERS_PER_VALUE = 256
_ALWAYS_REPEATED, _REPEATS_PER_VALUE = 50_000, 8

_MODIFIERS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "BUILD"}
_SUPPORTED = _MODIFIERS | {
    *("PROTO", "STOP", "MARK", "BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET"),
    *("GLOBAL", "REDUCE", "NEWOBJ", "BINPERSID", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
    *("EMPTY_TUPLE", "EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "NONE", "NEWTRUE", "NEWFALSE"),
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINSTRING"),
}
"""The instructions that torch's restricted unpickler knows."""
_ALLOCATOR = re.compile(r"\w+ bytearray|torch(\.(cuda|sparse|storage))* \w*(Tensor|Storage)")


@dataclasses.dataclass(slots=True)
class _Object:
    """What is known about an object on the unpickler's stack."""

    literal: Any = None
    """A number, a string, a global's name, or a tuple of such literals."""
    size: int = 1
    """How many values it holds, if a shared one counts each time."""
    depth: int = 0


def shared_too_often(path: Path) -> UsageError:
    return UsageError(
        f"{path} refers to the same lists, dicts or text so often that it stands for far more "
        "values than it holds. Save a flat dict of tensors, as state_dict() gives."
    )


def nested_too_deep(path: Path) -> UsageError:
    return UsageError(
        f"{path} is nested more than {DEEPEST} levels deep. "
        "Save a flat dict of tensors, as state_dict() gives."
    )


class PickleScan:
    """Follows the pickles of one file, and raises ``UsageError`` for one that must not be loaded.

    Args:
        path: The file, for messages.
        capacity: The most bytes that one of its storages can have.
    """

    def __init__(self, path: Path, capacity: int) -> None:
        self._path, self._capacity = path, capacity
        self._values = self._repeated = 0

    @property
    def most_values(self) -> int:
        """How many values the pickles that were followed may stand for."""
        return _ALWAYS_REPEATED + _REPEATS_PER_VALUE * self._values

    def follow(self, stream: IO[bytes]) -> None:
        """Check the pickle that starts at the stream's position, and stop at its end."""
        try:
            self._follow(stream)
        except (ValueError, LookupError) as error:
            cause = f": {error!s:.100}" if isinstance(error, ValueError) else ""
            raise damaged(self._path, f"its pickle is cut short or garbled{cause}") from None

    def _follow(self, stream: IO[bytes]) -> None:
        frames: list[list[_Object]] = [[]]
        memo: dict[Any, _Object] = {}
        protocol: Any = "0 or 1"
        for opcode, argument, _ in pickletools.genops(stream):
            name = opcode.name
            if name not in _SUPPORTED:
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
                if self._repeated > self.most_values:
                    raise shared_too_often(self._path)
            elif not opcode.stack_before:
                size = 1 + (len(argument) // CHARACTERS_PER_VALUE if type(argument) is str else 0)
                frames[-1].append(_Object(argument, size))
                self._values += size
            else:
                self._combine(opcode, frames)

    def _combine(self, opcode: pickletools.OpcodeInfo, frames: list[list[_Object]]) -> None:
        """Carry out an instruction that makes an object from others, or adds them to one."""
        name = opcode.name
        if pickletools.markobject in opcode.stack_before:
            parts = frames.pop()
        else:
            count = len(opcode.stack_before) - (name in _MODIFIERS)
            parts = [frames[-1].pop() for _ in range(count)][::-1]
        if name not in _MODIFIERS:
            literal = tuple(part.literal for part in parts) if name.startswith("TUPLE") else None
            frames[-1].append(_Object(literal))
            self._values += 1
        if name in ("REDUCE", "NEWOBJ"):
            self._check_call(parts[0].literal, parts[1].literal)
        elif name == "BINPERSID":
            self._check_storage(parts[0].literal)
        whole = frames[-1][-1]
        for part in parts:
            whole.size += part.size
            whole.depth = max(whole.depth, part.depth + 1)
        if whole.depth > DEEPEST:
            raise nested_too_deep(self._path)

    def _check_call(self, function: Any, arguments: Any) -> None:
        """Refuse the calls that turn a few bytes into many, which torch.save never writes."""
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
        if protocol in ("0 or 1", 3, 4, 5):
            return UsageError(
                f"{self._path} was saved with pickle protocol {protocol}, which torch cannot load "
                "safely. Save it with torch.save, without `pickle_protocol`."
            )
        if instruction == "LONG4":
            return UsageError(
                f"{self._path} holds an integer of more than 255 bytes, which torch cannot load "
                "safely. Save it as text."
            )
        return damaged(self._path, f"its pickle has the unexpected instruction {instruction}")
