"""The kernel of nearly every operator: it checks the call, and runs the CPU's kernel on aliases."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from devtest.sim import generators, gpu_kernels, memory, races, restrictions
from devtest.sim.dispatch import HOST, Function, device_at, hidden_from_modes, index_of
from devtest.sim.memory import HostBuffer
from devtest.sim.races import Geometry
from devtest.sim.status import status
from devtest.sim.streams import CaptureHooks, Launch, Timeline, scheduler
from devtest.tensors.tree import tensor_leaves

# The arguments whose values a GPU checks inside the kernel. _INDEX_NAMES applies to every operator,
# and _CHECKED_VALUES to the operators that it names.
_INDEX_NAMES = ("index", "indices", "target")
_CHECKED_VALUES = {
    "_assert_async": ("self",),
    "binary_cross_entropy": ("self", "target"),
    "multinomial": ("self",),
}
# CUDA's kernels move these inputs to the device themselves.
_MAY_BE_ON_CPU = {
    "index": ("indices",),
    "_index_put_impl_": ("indices",),
    "bernoulli_": ("p",),
    "_ctc_loss": ("input_lengths", "target_lengths"),
    "_ctc_loss_backward": ("input_lengths", "target_lengths"),
}
_ALLOCATORS = ("empty", "empty_strided")
_PUBLIC_NAMES = {"_local_scalar_dense": "reading a value, as .item() does,"}
_ON_CPU = -1


class ArgumentTraits(NamedTuple):
    """How a kernel treats one parameter of its operator."""

    name: str
    is_tensor: bool
    is_written: bool
    may_be_on_cpu: bool
    is_checked: bool
    """Whether a GPU checks its values inside the kernel."""


class Kernel:
    """Runs an operator on a device. Its schema is read on first use, which keeps start-up short.

    Args:
        op: The operator.
        on_host: What to call on the CPU aliases, if not the operator itself.
        also_written: An argument that it writes, although its schema does not say so.
    """

    def __init__(
        self, op: OpOverload, on_host: Function | None = None, also_written: str = ""
    ) -> None:
        self.op, self._on_host, self._also_written = op, on_host, also_written
        self.parameters: dict[str, ArgumentTraits] | None = None

    def _prepare(self) -> dict[str, ArgumentTraits]:
        op, parameters = self.op, {}
        name = self.name = op.overloadpacket.__name__
        checked = _INDEX_NAMES + _CHECKED_VALUES.get(name, ())
        for argument in op._schema.arguments:
            is_written = bool(argument.alias_info and argument.alias_info.is_write)
            is_written |= argument.name == self._also_written
            parameters[argument.name] = ArgumentTraits(
                argument.name,
                is_tensor=str(argument.type) in ("Tensor", "Optional[Tensor]"),
                is_written=is_written,
                may_be_on_cpu=argument.name in _MAY_BE_ON_CPU.get(name, ()),
                is_checked=not is_written and argument.name in checked,
            )
        self.function: Function = self._on_host or op._op
        self.check = restrictions.check_for(op)
        self.refine_access = races.access_rule(name)
        self.synchronizes = restrictions.synchronization_test(op)
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags or "generator" in parameters
        self.is_product = name in gpu_kernels.PRODUCTS and not self._on_host
        self.writes_results = name not in _ALLOCATORS
        self.parameters = parameters
        return parameters

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if status.is_unusable:
            status.raise_error()
        parameters = self.parameters or self._prepare()
        call = KernelCall(self)
        call.args = list(map(call.to_host, args, parameters.values()))
        call.kwargs = kwargs and {k: call.to_host(v, parameters[k]) for k, v in kwargs.items()}
        if call.index is None:
            call.index = index_of(None)
        stream = call.stream = scheduler.current(call.index)
        if self.check:
            self.check(call.named_arguments())
        if self.refine_access:
            call.refine_accesses(self.refine_access)
        launch = stream.launch(self.op, own_frames=2)
        for buffer, geometry, is_write in call.accesses:
            buffer.add(launch, geometry, is_write)
        if self.synchronizes and self.synchronizes(call.named_arguments()):
            scheduler.synchronize_stream(stream, _PUBLIC_NAMES.get(self.name, self.op))
        if capture := stream.capture:
            call.save_state(capture)
        try:
            result = call.execute()
        finally:
            for tensor, alias, geometry in call.written.values():
                memory.write_back(tensor, alias, geometry)
        result = call.to_device(result, launch)
        if capture:
            capture.add(self.op, call.accesses, call.replayer())
        return result


def kernel_for(op: OpOverload, on_host: Function | None = None) -> Function:
    """Return a kernel that runs ``op``, or ``on_host`` in its place, on CPU aliases."""
    return hidden_from_modes(Kernel(op, on_host).run)


class KernelCall:
    """One call of an operator."""

    args: list[Any]
    kwargs: dict[str, Any]
    stream: Timeline

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.function = kernel, kernel.function
        self.index: int | None = None
        self.accesses: list[tuple[HostBuffer, Geometry, bool]] = []
        """The arguments' memory, the view of it, and whether that is written."""
        self.results: list[HostBuffer] = []
        self.written: dict[int, tuple[Tensor, Tensor, Geometry]] = {}
        """Each argument that it writes, with its alias and its geometry before the call."""
        self._aliases: dict[int, Tensor] = {}

    def named_arguments(self) -> dict[str, Any]:
        return dict(zip(self.kernel.parameters or (), self.args, strict=False), **self.kwargs)

    def to_host(self, value: Any, parameter: ArgumentTraits) -> Any:
        """Return what the CPU's kernel gets in place of an argument."""
        if isinstance(value, Tensor):
            if not value.is_cpu:
                return self._alias(value, parameter)
            # A 0-d CPU tensor is passed to a GPU's kernel by value.
            if not parameter.may_be_on_cpu and (value.ndim or parameter.is_written):
                self._use_device(_ON_CPU, parameter)
        elif type(value) is list:
            return [self.to_host(item, parameter) for item in value]
        elif type(value) is torch.device:
            self.index = index_of(value)
            return HOST
        elif parameter.is_tensor and value is not None and self.function is self.kernel.op._op:
            # torch passed a Python number for a Tensor parameter, which needs another overload.
            self.function = self.kernel.op.overloadpacket._op
        return value

    def _use_device(self, index: int, parameter: ArgumentTraits) -> None:
        if self.index is not None and self.index != index:
            first, second = (HOST if i == _ON_CPU else device_at(i) for i in (self.index, index))
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{first} and {second}! (when checking argument {parameter.name} of "
                f"{self.kernel.op})"
            )
        self.index = index

    def _alias(self, tensor: Tensor, parameter: ArgumentTraits) -> Tensor:
        """Return a CPU tensor that shares the memory of a device tensor."""
        buffer, is_written = memory.buffer_of(tensor.untyped_storage()), parameter.is_written
        if buffer.index != self.index:
            self._use_device(buffer.index, parameter)
        geometry: Any = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        self.accesses.append((buffer, geometry, is_written))
        # A tensor that is passed twice has one alias, since kernels test for identity.
        alias = self._aliases.get(id(tensor))
        if alias is None or (is_written and alias is buffer.tensor):
            alias = self._aliases[id(tensor)] = buffer.alias(tensor, geometry, is_written)
        if is_written:
            self.written[id(alias)] = tensor, alias, geometry
        return alias

    def refine_accesses(self, rule: races.AccessRule) -> None:
        """Correct the accesses of an operator that touches less or more than its schema says."""
        arguments = self.named_arguments()
        for name, (selection, writes) in rule(arguments).items():
            if isinstance(alias := arguments.get(name), Tensor):
                storage = alias.untyped_storage()
                for number, (buffer, geometry, is_written) in enumerate(self.accesses):
                    if buffer.host is storage and geometry == races.geometry_of(alias):
                        view: Any = (*geometry, selection) if selection else geometry
                        self.accesses[number] = buffer, view, is_written or writes
                        break

    def execute(self) -> Any:
        """Run the CPU's kernel. Defer an error that a GPU would find only inside its kernel."""
        if status.failed_assert is not None:
            # Nobody can read this result. Use valid indices, since a bad one could crash the CPU.
            try:
                return self._call(self._with_valid_values())
            except Exception:
                status.raise_error()
        if self.kernel.is_product and gpu_kernels.is_slow_in_half_precision(self.args):
            return self._call_widened()
        try:
            return self._call(self.args)
        except (IndexError, RuntimeError) as error:
            if "DefaultCPUAllocator" in str(error):
                self.written.clear()  # A failed resize has changed the alias's shape.
                raise memory.host_out_of_memory_error(error) from None
            if gpu_kernels.has_gpu_only_dtype(self.kernel.name, self.args):
                return self._call_widened()
            has_checks = any(each.is_checked for each in (self.kernel.parameters or {}).values())
            if not (has_checks and status.defers_errors):
                raise
            first_error = error
        try:
            result = self._call(self._with_valid_values())
        except (IndexError, RuntimeError):
            raise first_error from None
        if not self.stream.capture:  # A GPU runs nothing during a capture.
            status.record_assert(self.kernel.op, first_error)
        return result

    def _call_widened(self) -> Any:
        written = [alias for _, alias, _ in self.written.values()]
        return gpu_kernels.call_widened(self._call, self.args, self.kwargs, written)

    def _with_valid_values(self) -> list[Any]:
        parameters = (self.kernel.parameters or {}).values()
        return [
            _with_valid_values(self.kernel.name, value) if parameter.is_checked else value
            for value, parameter in zip(self.args, parameters, strict=False)
        ]

    def _call(self, args: list[Any], kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or self.kwargs
        if not self.kernel.is_random:
            return self.function(*args, **kwargs)
        return self.generator.run_kernel(functools.partial(self._call_with, args, kwargs))

    def _call_with(self, args: list[Any], kwargs: dict[str, Any], host: torch.Generator) -> Any:
        names = list(self.kernel.parameters or ())
        if "generator" not in names:
            with generators.as_cpu_default(host):
                return self.function(*args, **kwargs)
        if (position := names.index("generator")) < len(args):
            return self.function(*args[:position], host, *args[position + 1 :], **kwargs)
        return self.function(*args, **{**kwargs, "generator": host})

    @functools.cached_property
    def generator(self) -> generators.DeviceGenerator:
        """The generator from which a random operator draws."""
        given = self.named_arguments().get("generator")
        return generators.find_generator(given, self.stream.index)

    def to_device(self, result: Any, launch: Launch) -> Any:
        """Return what the caller gets in place of the CPU's result."""
        if isinstance(result, Tensor):
            if self.written and (entry := self.written.get(id(result))):
                return entry[0]
            if result.layout is not torch.strided or result.is_quantized or result.is_nested:
                raise memory.unsupported_layout_error(self.kernel.op)
            for alias in self._aliases.values():
                if alias is result:  # The CPU's kernel returned its input.
                    result = result.clone()
            buffer = memory.allocate(result, self.stream)
            self.results.append(buffer)
            # In deterministic mode, torch fills the result of `empty`.
            if self.kernel.writes_results or torch.are_deterministic_algorithms_enabled():
                buffer.add(launch, buffer.geometry, True)
            return memory.on_device(result, buffer)
        if isinstance(result, tuple | list):
            return type(result)(self.to_device(each, launch) for each in result)
        return result

    def save_state(self, capture: CaptureHooks) -> None:
        """Have a capture save what this call is about to change."""
        if self.kernel.is_random:
            capture.save_generator(self.generator)
        for buffer, _, is_written in self.accesses:
            if is_written:
                capture.save_memory(buffer)

    def replayer(self) -> Function:
        """Return a function that repeats the call on the same memory, and keeps no buffer alive."""
        outputs = [buffer.tensor for buffer in self.results if self.kernel.writes_results]
        self.accesses += [(buffer, buffer.geometry, True) for buffer in self.results if outputs]
        aliases, written = set(map(id, self._aliases.values())), set(self.written)
        self.accesses, self.results, self.written = [], [], {}

        def by_value(value: Any) -> Any:
            is_scalar = isinstance(value, Tensor) and id(value) not in aliases and not value.ndim
            return value.clone() if is_scalar and id(value) not in written else value

        self.args = list(map(by_value, self.args))

        def replay() -> None:
            fresh = (x for x in tensor_leaves(self.execute()) if id(x) not in written)
            for output, value in zip(outputs, fresh, strict=False):
                memory.copy_conj_and_neg(output, value)
                output.copy_(value)

        return replay


def _with_valid_values(op_name: str, value: Any) -> Any:
    """Return a replacement for a checked input, with values that pass every assert.

    If the call succeeds with these, its error depended on the data, and a GPU would assert. Any
    other error is about shapes or dtypes, and a GPU's host code would raise it at once.
    """
    if isinstance(value, list):
        return [_with_valid_values(op_name, item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if op_name in _CHECKED_VALUES:
        return torch.ones_like(value)
    return torch.zeros_like(value) if value.dtype in (torch.int32, torch.int64) else value
