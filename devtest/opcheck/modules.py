"""Modules as operators: their parameters, buffers and mode become inputs of each call."""

import contextlib
import copy
import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from devtest.opcheck.call import OpCall, TensorArg
from devtest.opinfo.calls import error_from
from devtest.tensors.tree import tensor_leaves

TRAINING = "training"


class ModuleCaller:
    """Calls a copy of a module with the state of a call, so that the user's module is unchanged.

    Args:
        module: The user's module.
        names: For each tensor of the state that the module has, its own name for it.
    """

    def __init__(self, module: Module, names: Mapping[str, str]) -> None:
        self.module, self.names = module, names
        self.updated: Sequence[str] = ()
        """The buffers whose values after the call are returned beside the result."""
        self._stored = module.state_dict(keep_vars=True).keys() & dict(module.named_buffers())
        self._separates_dtypes = True
        self.reset()

    def reset(self) -> None:
        """Forget what earlier calls have cached in the module."""
        self._copies: dict[object, Module] = {}
        self._recent_states: dict[Module, deque[object]] = defaultdict(lambda: deque(maxlen=2))

    @contextlib.contextmanager
    def using_one_new_copy(self) -> Iterator[None]:
        """Within the block, calls in different dtypes go to the same copy, which is a new one."""
        copies, self._copies, self._separates_dtypes = self._copies, {}, False
        try:
            yield
        finally:
            self._copies, self._separates_dtypes = copies, True

    def __call__(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        module = self._copy(tensor_leaves((args, kwargs, state)), state.get(TRAINING))
        tensors: dict[str, Any] = {name: module.get_buffer(name) for name in self._stored}
        tensors |= {own: state[name] for name, own in self.names.items()}
        # Otherwise one input could leave NaNs in the running statistics of the next.
        tensors |= {name: tensors[name].clone() for name in self._stored}
        # A cache may check addresses. While the last state is alive, the next one has others.
        self._recent_states[module].append(tensors)
        result = torch.func.functional_call(module, tensors, args, kwargs)
        updated = [tensors[self.names[name]].detach() for name in self.updated]
        return (result, updated) if updated else result

    def _copy(self, tensors: Sequence[torch.Tensor], is_training: bool | None) -> Module:
        """Return the copy for these tensors. Each dtype has its own, as it would in a program."""
        device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        dtypes = (x.dtype for x in tensors if x.is_floating_point() and self._separates_dtypes)
        if (key := (device, is_training, next(dtypes, None))) not in self._copies:
            with torch.inference_mode(False):
                module = self._copies[key] = _copy_of(self.module).to(device)
            if is_training not in (None, module.training):
                module.train(not module.training)
        return self._copies[key]


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleState:
    """The floating parameters and buffers that an operator shares with its reference."""

    tensors: Mapping[str, torch.Tensor]
    op: ModuleCaller
    reference: ModuleCaller | None
    unmatched: Sequence[str] = ()
    """The tensors that keep their values, because their counterparts are not known."""

    @classmethod
    def of(cls, op: Module, reference: Module | None) -> "ModuleState":
        own = _floating_state(op)
        if reference is None:
            return cls(own, ModuleCaller(op, {name: name for name in own}), None)
        other = _floating_state(reference)
        names = _match(own, other)
        spare = [name for name in own if name not in names]
        lacking = [name for name in other if name not in names.values()]
        tensors, op_names = {name: own[name] for name in names}, {name: name for name in names}
        # A spare tensor may hold the lacking ones in another form. Otherwise they are ignored.
        if not (spare or _has_plain_tensors(op)):
            tensors |= {name: other[name] for name in lacking}
            names |= {name: name for name in lacking}
            lacking = []
        callers = ModuleCaller(op, op_names), ModuleCaller(reference, names)
        return cls(tensors, *callers, unmatched=spare + lacking)

    def added_to(self, call: OpCall, dtype: torch.dtype | None) -> OpCall:
        """Return a call with this state. Its main dtype becomes ``dtype``, if that is floating."""
        devices = (x.device for x in call.tensors.values() if x.device.type != "cpu")
        device = next(devices, None)
        main = next((x.dtype for x in self.tensors.values()), None)
        state: dict[str, Any] = {}
        for name, x in self.tensors.items():
            is_cast = dtype is not None and dtype.is_floating_point and x.dtype is main
            arg = TensorArg.of(x.to(dtype) if is_cast else x)
            is_trained = isinstance(x, torch.nn.Parameter) and x.requires_grad
            state[name] = dataclasses.replace(
                arg, device=device or x.device, required_grad=is_trained
            )
        return call.with_state(state | {TRAINING: self.op.module.training})

    def randomized(self, call: OpCall, generator: torch.Generator) -> OpCall:
        """Return the call with other parameters, since initial ones and zeros hide many bugs."""
        changes = {}
        for name, slot in call.state_slots.items():
            if name == TRAINING:
                continue
            arg = call.tensors[slot]
            values = arg.values.to(torch.promote_types(arg.values.dtype, torch.float32))
            noise = torch.rand(values.shape, generator=generator, device="cpu") - 0.5
            # A buffer with several values is usually a table or a mask, and is not learnt.
            if _is_constant(values) or isinstance(self.tensors[name], torch.nn.Parameter):
                values = values * (1 + noise) if values.any() else values + 2 * noise
                changes[slot] = dataclasses.replace(arg, values=values.to(arg.values.dtype))
        return call.with_leaves(changes)

    def find_updated_buffers(
        self, call: OpCall, evaluate: Callable[[OpCall], Sequence[Any]]
    ) -> None:
        """Make the buffers that the reference updates in training count as outputs."""
        callers = [self.op, self.reference] if self.reference else [self.op]
        shared = [name for name in self.tensors if all(name in each.names for each in callers)]
        buffers = [
            name for name in shared if not isinstance(self.tensors[name], torch.nn.Parameter)
        ]
        if not buffers:
            return
        slots, callers[-1].updated = call.state_slots, buffers
        outputs = evaluate(call.with_leaves({slots[TRAINING]: True}))[-len(buffers) :]
        before = [call.data[slots[name]].double() for name in buffers]
        changes = zip(buffers, before, outputs, strict=False)
        updated = [name for name, x, y in changes if not torch.equal(x, torch.from_numpy(y))]
        for caller in callers:
            caller.updated = updated


def _copy_of(module: Module) -> Module:
    """Return a deep copy, which shares the attributes that cannot be copied, such as locks."""
    shared: dict[int, Any] = {}
    standard = vars(Module())
    for owner in module.modules():
        for name, value in vars(owner).items():
            if name not in standard and error_from(copy.deepcopy, value):
                shared[id(value)] = value
    return copy.deepcopy(module, shared)


def _floating_state(module: Module) -> dict[str, torch.Tensor]:
    stored = module.state_dict(keep_vars=True)
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: x for name, x in tensors if name in stored and x.is_floating_point()}


def _has_plain_tensors(module: Module) -> bool:
    """Return whether a module keeps floating tensors that its ``state_dict`` lacks."""
    attributes = [x for each in module.modules() for x in vars(each).values() if torch.is_tensor(x)]
    stored = module.state_dict(keep_vars=True)
    buffers = [x for name, x in module.named_buffers() if name not in stored]
    return any(x.is_floating_point() for x in attributes + buffers)


def _match(own: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Pair two modules' tensors by name, then by values, and then by shape if that is certain."""

    def is_equal(name: str, candidate: str) -> bool:
        x, y = own[name], other[candidate]
        return torch.equal(x.detach().cpu(), y.detach().to("cpu", x.dtype))

    def has_same_ending(name: str, candidate: str) -> bool:
        return name.rpartition(".")[2] == candidate.rpartition(".")[2] and is_equal(name, candidate)

    def is_random_alike(name: str, candidate: str) -> bool:
        """A constant may stand for another, as 0 does for 1 + 0, and a square may be transposed."""
        shape, tensors = own[name].shape, (own[name], other[candidate])
        are_random = all(isinstance(x, torch.nn.Parameter) and not _is_constant(x) for x in tensors)
        return are_random and len(set(shape)) == len(shape)

    names: dict[str, str] = {}
    for rule in (str.__eq__, has_same_ending, is_equal, is_random_alike):
        free = [key for key in other if key not in names.values()]
        for name in [name for name in own if name not in names]:
            found = [k for k in free if other[k].shape == own[name].shape and rule(name, k)]
            # Layers of one kind come in the same order. Otherwise several candidates are a guess.
            if len(found) == 1 or (found and rule is has_same_ending):
                names[name] = found[0]
                free.remove(found[0])
    return names


def _is_constant(x: torch.Tensor) -> bool:
    return bool((x == x.flatten()[:1].sum()).all())
