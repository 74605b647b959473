"""``record`` and ``dump``."""

import atexit
import contextlib
import enum
import errno
import operator
import os
import sys
import threading
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from devtest._base import settings
from devtest.errors import UsageError
from devtest.modeldiff import ranks
from devtest.modeldiff.entries import Key, Placement, Tags, checked_sharding
from devtest.modeldiff.formats import recording
from devtest.modeldiff.gradients import GradientTaps
from devtest.modeldiff.hooks import ROOT, arguments_of, modules_of, plain_name, untraced, watching
from devtest.modeldiff.leaves import is_numbers, leaves, on_host, tensors
from devtest.modeldiff.patterns import Filter, Names

_active: list["Recording"] = []
_has_read_environment = False


def dump(name: str, value: Any, /, **tags: Any) -> None:
    """Add a value to the recording in progress. With none, do nothing.

    Setting ``DEVTEST_DUMP_DIR`` to a folder starts a recording at the first call.

    Args:
        name: Any text. A name may be used again and again.
        value: A tensor, an array, a number or text, or sequences, mappings and dataclasses of them.
        tags: What tells this value from others of its name, such as ``layer=3``. Three have a
            meaning: ``step`` and ``rank`` replace the recording's own, and ``shard`` says how the
            ranks' values make one: the dim to concatenate along, ``"sum"`` or ``"replicated"``.
    """
    if _active or (not _has_read_environment and _start_from_environment()):
        untraced(_active[-1].dump)(name, value, **tags)


def _start_from_environment() -> bool:
    global _has_read_environment
    if folder := settings.text(settings.DUMP_KEY):
        only, ignore = (
            settings.split_names(settings.text(key))
            for key in (settings.DUMP_ONLY_KEY, settings.DUMP_IGNORE_KEY)
        )
        remedy = f"Delete it, or set {settings.DUMP_KEY} to another folder."
        _active.append(current := Recording(Path(folder), Filter(only, ignore), remedy))
        # Python sets `last_value` when an exception ends the program.
        atexit.register(lambda: current.close(is_complete=not hasattr(sys, "last_value")))
    _has_read_environment = True
    return bool(folder)


@contextlib.contextmanager
def record(
    model: nn.Module | None,
    path: str | os.PathLike[str],
    *,
    gradients: bool = False,
    only: Names = (),
    ignore: Names = (),
    steps: Container[int] | None = None,
    rank: int | None = None,
    overwrite: bool = False,
) -> Iterator["Recording"]:
    """Keep each module's inputs and outputs, and all that is given to ``dump``, in a folder.

    Args:
        model: The model to watch, or None to keep only what is dumped.
        path: The folder, which all ranks share.
        gradients: Also keep the gradients of inputs, outputs and parameters.
        only: Patterns for the names to keep, such as ``"layers.3"`` or ``"*:output"``.
        ignore: Patterns for names to leave out.
        steps: The steps to keep. ``Recording.step`` begins the next one.
        rank: This process's rank. By default it is the process group's or the launcher's.
        overwrite: Replace a recording that is there. Without it, that is a ``UsageError``.
    """
    modules = {} if model is None else modules_of(model)
    remedy = "Choose another folder, or pass overwrite=True."
    own_rank, world_size = ranks.whereabouts() if rank is None else (_count(rank, "rank"), None)
    if not (steps is None or isinstance(steps, Container)):
        raise UsageError(f"`steps` must be a collection such as [3] or range(3), not {steps!r}.")
    if gradients and model is not None and any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("Lazy modules have no parameters to follow yet. Run the model once first.")
    current = Recording(Path(path), Filter(only, ignore), remedy, steps, rank)
    if overwrite:
        try:
            recording.remove(current.path, own_rank, world_size)
        except OSError as error:
            raise _cannot_record(current.path, error) from None
    current.writer(own_rank)
    is_complete = False
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: current.close(is_complete))
        taps = stack.enter_context(GradientTaps(current.add)) if gradients else None
        if taps and model is not None:
            for name, parameter in model.named_parameters():
                taps.follow(parameter, f"{plain_name(model, name)}:grad", lambda: current.now)
        stack.enter_context(watching(modules, _Watcher(current, taps)))
        _active.append(current)
        stack.callback(_active.remove, current)
        yield current
        is_complete = True


class Recording:
    """A recording in progress."""

    def __init__(
        self,
        path: Path,
        names: Filter,
        remedy: str,
        steps: Container[int] | None = None,
        rank: int | None = None,
    ) -> None:
        self.path = path.absolute()
        self.now = 0
        """The number of the current step."""
        self._names, self._remedy, self._steps, self._rank = names, remedy, steps, rank
        self._writers: dict[tuple[int, int], recording.Writer] = {}
        self._lock = threading.RLock()

    def step(self) -> None:
        """Begin the next step. The first is step 0."""
        self.now += 1

    def dump(self, name: str, value: Any, /, **tags: Any) -> None:
        step = _count(tags.pop("step", self.now), "step")
        rank, shard = tags.pop("rank", None), tags.pop("shard", None)
        rank = self._own_rank() if rank is None else _count(rank, "rank")
        placement = () if shard is None else ((checked_sharding(shard, "`shard`"), rank),)
        words: Tags = tuple((tag, _as_text(text)) for tag, text in sorted(tags.items()))
        for path, leaf in leaves(value, str(name)):
            self.add(Key(path, step, words, rank=rank), leaf, placement)

    def add(self, key: Key, leaf: Any, placement: Placement = ()) -> None:
        """Write one value, if the filters admit it."""
        if not self._names.admits(key.name) or not (self._steps is None or key.step in self._steps):
            return
        identity = id(leaf)
        leaf, placement = ranks.local_part(leaf) or (leaf, placement)
        if is_numbers(leaf):
            value: torch.Tensor | str = on_host(leaf)
        elif leaf is None or isinstance(leaf, _WORDS):
            value = repr(leaf)
        else:
            raise UsageError(
                f"Cannot dump {key.name!r}, which is a {type(leaf).__name__}. "
                "Dump the tensors in it, or a dict of them."
            )
        with self._lock:
            writer = self.writer(self._own_rank() if key.rank is None else key.rank)
            try:
                writer.add(key, value, placement, identity)
            except OSError as error:
                raise _cannot_record(self.path, error) from None

    def writer(self, rank: int) -> recording.Writer:
        """Return a rank's writer. A forked process must not go on with its parent's."""
        if (owner := (os.getpid(), rank)) not in self._writers:
            world_size = ranks.whereabouts()[1] if self._rank is None else None
            try:
                self._writers[owner] = recording.Writer(self.path, rank, world_size)
            except OSError as error:
                if isinstance(error, FileExistsError) and self.path.is_dir():
                    problem = f"{self.path} already holds a recording of rank {rank}."
                    raise UsageError(f"{problem} {self._remedy}") from None
                raise _cannot_record(self.path, error) from None
        return self._writers[owner]

    def close(self, is_complete: bool) -> None:
        try:
            with self._lock, contextlib.ExitStack() as stack:
                for (process, _), writer in self._writers.items():
                    if process == os.getpid():
                        stack.callback(writer.close, is_complete)
        except OSError as error:
            raise _cannot_record(self.path, error) from None

    def _own_rank(self) -> int:
        return ranks.whereabouts()[0] if self._rank is None else self._rank


_WORDS = (str, bytes, int, range, enum.Enum, torch.dtype, torch.device)


def _cannot_record(folder: Path, error: OSError) -> UsageError:
    message = f"Cannot record into {folder}: {error.strerror}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        message += " What was recorded so far can be read. Make room, or record less with `only`."
    return UsageError(message)


def _count(value: Any, what: str) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= 0:
            return number
    raise UsageError(f"`{what}` must be an integer from 0 up, not {value!r}.")


def _as_text(tag: Any) -> str:
    """A tensor's own text names its device and dtype, in which two runs differ."""
    return str(tag.tolist() if isinstance(tag, torch.Tensor) else tag)


class _Watcher:
    def __init__(self, current: Recording, taps: GradientTaps | None) -> None:
        self._recording, self._taps = current, taps

    def enter(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._keep(name, "input", arguments_of(args, kwargs))

    def leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._keep(name, "output", output)

    def _keep(self, module: str, role: str, values: Any) -> None:
        module, step = module or ROOT, self._recording.now
        is_recomputed = torch._C._current_graph_task_id() != -1
        for path, tensor in tensors(values, role):
            if not is_recomputed:
                self._recording.add(Key(f"{module}:{path}", step), tensor)
            if self._taps:
                self._taps.await_next(tensor, Key(f"{module}:grad_{path}", step), is_recomputed)
