"""``record`` and ``dump``: saving the values of a run, to compare them later."""

import atexit
import contextlib
import enum
import errno
import operator
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from devtest._base import settings
from devtest._compat import torch_ops, torch_tensors
from devtest.compare.host import is_dtensor
from devtest.errors import UsageError
from devtest.modeldiff import instrumentation, saved_values
from devtest.modeldiff.formats.recording import RecordingWriter, delete_recording
from devtest.modeldiff.instrumentation import ROOT, Args, Kwargs
from devtest.modeldiff.rules import NameFilter, Patterns
from devtest.modeldiff.saved_values import Placement, Sharding, ValueKey, checked_sharding

_SAVED_AS_TEXT = (str, bytes, int, range, enum.Enum, torch.dtype, torch.device, type(None))
_DISK_FULL_ADVICE = "What was recorded so far can be read. Make room, or record less with `only`."

_active: list["Recording"] = []
_has_read_environment = False


def dump(name: str, value: Any, /, **tags: Any) -> None:
    """Add a value to the recording in progress. If there is none, do nothing.

    A recording is in progress inside a :func:`record` block. If the environment variable
    ``DEVTEST_DUMP_DIR`` names a folder, the first call starts one there. The value is written to
    the file before this returns, so it survives a crash.

    Args:
        name: The name under which two runs' values are matched. If it is used more than once, the
            calls are numbered.
        value: A tensor, an array, a number or a string, or nested sequences, mappings and
            dataclasses of those. Each part is saved under a dotted name, such as ``cache.keys``.
        **tags: Labels that distinguish values of the same name, such as ``layer=3``. Three are
            special. ``step`` and ``rank`` override the recording's own. ``shard`` says how the
            ranks' values combine: a dim to concatenate along, ``"sum"`` or ``"replicated"``.

    Raises:
        UsageError: If the value has a type that cannot be saved, or the folder cannot be written.

    Example:
        >>> import tempfile, torch
        >>> from devtest import diff_runs, dump, record
        >>> dump("hidden", torch.ones(4))  # Nothing is being recorded, so this does nothing.
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with record(None, folder):
        ...         for layer in range(2):
        ...             dump("hidden", torch.ones(4), layer=layer)
        ...     [str(row.key) for row in diff_runs(folder, folder).rows]
        ['hidden [layer=0]', 'hidden [layer=1]']
    """
    if _active or (not _has_read_environment and _start_from_environment()):
        torch_ops.disable_compile(_active[-1].dump)(name, value, **tags)


def _start_from_environment() -> bool:
    global _has_read_environment
    if folder := settings.env_text(settings.DUMP_KEY):
        keys = settings.DUMP_ONLY_KEY, settings.DUMP_IGNORE_KEY
        only, ignore = (settings.split_names(settings.env_text(key)) for key in keys)
        remedy = f"Delete it, or set {settings.DUMP_KEY} to another folder."
        _active.append(recording := Recording(Path(folder), NameFilter(only, ignore), remedy))
        # Python sets `last_value` when an exception ends the program.
        atexit.register(lambda: recording._close(is_complete=not hasattr(sys, "last_value")))
    _has_read_environment = True
    return bool(folder)


@contextlib.contextmanager
def record(
    model: nn.Module | None,
    path: str | os.PathLike[str],
    *,
    gradients: bool = False,
    only: Patterns = (),
    ignore: Patterns = (),
    steps: Container[int] | None = None,
    rank: int | None = None,
    overwrite: bool = False,
) -> Iterator["Recording"]:
    """Save each module's inputs and outputs, and every :func:`dump`, during a ``with`` block.

    The values get names such as ``layers.0:input.0`` and ``layers.0:output``. Compare two
    recordings with :func:`diff_runs` or ``devtest diff``.

    Args:
        model: The model to record, or None to save only what is passed to ``dump``.
        path: The folder to write to. All ranks use the same one.
        gradients: Whether to also save the gradients of inputs, outputs and parameters.
        only: Patterns for the names to save, such as ``"layers.3"`` or ``"*:output"``. By default
            all are saved.
        ignore: Patterns for names to leave out.
        steps: The steps to save, such as ``range(3)``. :meth:`Recording.step` starts the next one.
        rank: This process's rank. The default is that of the process group, or else ``$RANK``.
        overwrite: Whether to replace a recording that is already in the folder.

    Yields:
        The :class:`Recording`.

    Raises:
        UsageError: If the folder cannot be written, or has a recording and ``overwrite`` is False.

    Example:
        >>> import tempfile, torch
        >>> from devtest import diff_runs, record
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        >>> x = torch.randn(4, 8)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with record(model, f"{folder}/before"):
        ...         y = model(x)
        ...     model[1] = torch.nn.ReLU()
        ...     with record(model, f"{folder}/after"):
        ...         y = model(x)
        ...     diff_runs(f"{folder}/before", f"{folder}/after").first_divergence
        '1:output'
    """
    modules = {} if model is None else instrumentation.observable_modules(model)
    own_rank, world_size = _rank_and_world_size() if rank is None else (_index(rank, "rank"), None)
    if not (steps is None or isinstance(steps, Container)):
        raise UsageError(f"`steps` must be a collection such as [3] or range(3), not {steps!r}.")
    if gradients and model is not None and any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("Lazy modules have no parameters to record yet. Run the model once first.")
    remedy = "Choose another folder, or pass overwrite=True."
    recording = Recording(Path(path), NameFilter(only, ignore), remedy, steps, rank)
    with _explain_write_errors(recording.path):
        if overwrite:
            delete_recording(recording.path, own_rank, world_size)
        recording._writer(own_rank)  # A bad folder should fail before the model runs.
    with contextlib.ExitStack() as stack:
        stack.push(lambda error_type, *_: recording._close(is_complete=error_type is None))
        observer = stack.enter_context(_ModuleRecorder(recording, gradients))
        if gradients and model is not None:
            for name, parameter in model.named_parameters():
                observer.watch_parameter(parameter, instrumentation.unwrapped_name(model, name))
        stack.enter_context(instrumentation.observe_calls(modules, observer))
        _active.append(recording)
        stack.callback(_active.remove, recording)
        yield recording


class Recording:
    """A recording in progress. Get one from :func:`record`, and do not construct it.

    Attributes:
        path: The folder that it writes to.
        now: The number of the current step, from 0.
    """

    def __init__(
        self,
        path: Path,
        names: NameFilter,
        remedy: str,
        steps: Container[int] | None = None,
        rank: int | None = None,
    ) -> None:
        self.path, self.now = path.absolute(), 0
        self._names, self._remedy, self._steps, self._rank = names, remedy, steps, rank
        self._writers: dict[tuple[int, int], RecordingWriter] = {}
        self._lock = threading.RLock()

    def step(self) -> None:
        """Start the next step. Call it at the end of each iteration of a loop."""
        self.now += 1

    def dump(self, name: str, value: Any, /, **tags: Any) -> None:
        """Add a value to this recording, even if another one was started inside it.

        Args:
            name: As for :func:`dump`.
            value: As for :func:`dump`.
            **tags: As for :func:`dump`.
        """
        step = _index(tags.pop("step", self.now), "step")
        rank, shard = tags.pop("rank", None), tags.pop("shard", None)
        rank = self._own_rank() if rank is None else _index(rank, "rank")
        placement = () if shard is None else ((checked_sharding(shard, "`shard`"), rank),)
        labels = tuple((tag, _tag_text(text)) for tag, text in sorted(tags.items()))
        for leaf_name, leaf in saved_values.named_leaves(value, str(name)):
            self._add(ValueKey(leaf_name, step, labels, rank=rank), leaf, placement)

    def _add(self, key: ValueKey, leaf: Any, placement: Placement = ()) -> None:
        """Write one value, unless its name or its step is filtered out."""
        is_step_wanted = self._steps is None or key.step in self._steps
        if not (is_step_wanted and self._names.accepts(key.name)):
            return
        identity = id(leaf)
        leaf, placement = _local_shard(leaf) or (leaf, placement)
        if saved_values.is_numeric(leaf):
            value: torch.Tensor | str = saved_values.cpu_tensor(leaf)
        elif isinstance(leaf, _SAVED_AS_TEXT):
            value = repr(leaf)
        else:
            raise UsageError(
                f"Cannot dump {key.name!r}, which is a {type(leaf).__name__}. "
                "Dump the tensors in it, or a dict of them."
            )
        with self._lock, _explain_write_errors(self.path):
            writer = self._writer(self._own_rank() if key.rank is None else key.rank)
            writer.add(key, value, placement, identity)

    def _writer(self, rank: int) -> RecordingWriter:
        """Return a rank's writer. It is per process, so that a fork does not use its parent's."""
        if (owner := (os.getpid(), rank)) not in self._writers:
            world_size = _rank_and_world_size()[1] if self._rank is None else None
            try:
                self._writers[owner] = RecordingWriter(self.path, rank, world_size)
            except FileExistsError:
                if not self.path.is_dir():
                    raise
                problem = f"{self.path} already holds a recording of rank {rank}."
                raise UsageError(f"{problem} {self._remedy}") from None
        return self._writers[owner]

    def _close(self, is_complete: bool) -> None:
        with self._lock, _explain_write_errors(self.path), contextlib.ExitStack() as stack:
            for (process, _), writer in self._writers.items():
                if process == os.getpid():
                    stack.callback(writer.close, is_complete)

    def _own_rank(self) -> int:
        return _rank_and_world_size()[0] if self._rank is None else self._rank


@contextlib.contextmanager
def _explain_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot record into {folder}: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += f" {_DISK_FULL_ADVICE}"
        raise UsageError(message) from None


def _index(value: Any, parameter: str) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= 0:
            return number
    raise UsageError(f"`{parameter}` must be an integer from 0 up, not {value!r}.")


def _tag_text(tag: Any) -> str:
    """Return a tag as text. Leave out a tensor's device and dtype, which differ between runs."""
    return str(tag.tolist() if isinstance(tag, torch.Tensor) else tag)


def _rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = settings.env_text("RANK") or "0", settings.env_text("WORLD_SIZE") or "1"
    return settings.parse_number(rank, "RANK"), settings.parse_number(size, "WORLD_SIZE")


def _local_shard(value: Any) -> tuple[torch.Tensor, Placement] | None:
    """Return this rank's shard of a DTensor, if ``diff_runs`` can join shards of that kind."""
    if not is_dtensor(value):
        return None
    shardings: list[Sharding] = []
    for placement in value.placements:
        kind = type(placement).__name__
        if kind == "Shard":
            shardings.append(placement.dim)
        elif kind == "Replicate":
            shardings.append("replicated")
        elif kind == "Partial" and placement.reduce_op == "sum":
            shardings.append("sum")
        else:
            return None
    if (position := value.device_mesh.get_coordinate()) is None:
        return None
    local = value.detach().to_local()
    if hasattr(local, "wait"):  # An asynchronous collective may still be filling it.
        local = local.wait()
    return local, tuple(zip(shardings, position, strict=True))


class _ModuleRecorder(contextlib.ExitStack):
    """A ``CallObserver`` that saves inputs and outputs, and their gradients until it is closed.

    Gradients come from hooks on tensors, because backward hooks on modules change the graph and
    forbid in-place operators.
    """

    def __init__(self, recording: Recording, gradients: bool) -> None:
        super().__init__()
        self._recording, self._saves_gradients = recording, gradients
        self._pending = WeakIdKeyDictionary()
        """For each tensor with a hook: its version when hooked, and the keys for its gradient."""

    def enter(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self._save(name or ROOT, "input", instrumentation.merge_arguments(args, kwargs))

    def leave(self, name: str, module: nn.Module, args: Args, output: Any) -> None:
        self._save(name or ROOT, "output", output)

    def watch_parameter(self, parameter: torch.Tensor, name: str) -> None:
        """Save a parameter's gradient in every backward pass."""
        if parameter.requires_grad:
            self._hook(parameter, lambda: [ValueKey(f"{name}:grad", self._recording.now)])

    def _save(self, module: str, role: str, values: Any) -> None:
        # Activation checkpointing runs a module again during the backward pass.
        step, is_recomputed = self._recording.now, torch_ops.is_in_backward_pass()
        for path, tensor in instrumentation.named_tensors(values, role):
            if not is_recomputed:
                self._recording._add(ValueKey(f"{module}:{path}", step), tensor)
            if self._saves_gradients and tensor.requires_grad and torch.is_grad_enabled():
                keys, key = self._pending_keys(tensor), ValueKey(f"{module}:grad_{path}", step)
                if not (is_recomputed and key in keys):
                    keys.append(key)

    def _pending_keys(self, tensor: torch.Tensor) -> list[ValueKey]:
        """Return the list of keys under which a tensor's next gradient will be saved.

        A tensor that was changed in place has another gradient, so it gets a new hook and list.
        """
        keys: list[ValueKey]
        hooked_version, keys = self._pending.get(tensor, (None, []))
        version = torch_tensors.version_of(tensor)
        if hooked_version is None or (hooked_version != version and not tensor.is_leaf):
            keys = []
            self._pending[tensor] = version, keys
            # Reversed, so that the module which produces a gradient precedes those that receive it.
            self._hook(tensor, lambda: [keys.pop() for _ in range(len(keys))])
        return keys

    def _hook(self, tensor: torch.Tensor, take_keys: Callable[[], list[ValueKey]]) -> None:
        def save(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                for key in take_keys():
                    self._recording._add(key, gradient)

        self.enter_context(tensor.register_hook(save))
