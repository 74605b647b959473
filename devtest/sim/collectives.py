"""Communication between the simulated devices.

Between processes, gloo runs each collective of ``torch.distributed`` on the CPU aliases. Within a
process, the steps of ``nn.DataParallel`` are ordinary copies.
"""

import datetime
import functools
import types
import warnings
import weakref
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch._ops import OpOverload

from devtest.sim import dispatch
from devtest.sim.dispatch import HOST, Function, hidden_from_modes, simulator
from devtest.sim.launch import Kernel
from devtest.sim.status import NeedsRealGpu
from devtest.sim.streams import scheduler
from devtest.tensors.dtype_sets import float8_types
from devtest.tensors.tree import tensor_leaves

_NCCL_VERSION = (2, 27, 5)
_ON_ONE_BUFFER = ("_allgather_base_", "_reduce_scatter_base_")
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For each group, one with the same back end that takes CPU tensors, as the user's must not."""


def install() -> None:
    if simulator.is_cuda:
        _install_data_parallel()
    if not (dist.is_available() and dist.is_gloo_available()):
        return
    if simulator.is_cuda:
        _install_nccl()
    else:
        dist.Backend.default_device_backend_map[simulator.name] = dist.Backend.GLOO
        dist.Backend.backend_capability[dist.Backend.GLOO].append(simulator.name)
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are overridden.
        for op in dispatch.registered_for(simulator.dispatch_key, "c10d"):
            dispatch.register(op, _collective(op))


def _collective(op: OpOverload) -> Function:
    name, names = op.overloadpacket.__name__, [each.name for each in op._schema.arguments]
    written = "" if name in ("send", "barrier") else names[0]
    kernel = Kernel(op, functools.partial(_on_gloo, op), also_written=written)

    def run(*args: Any, **kwargs: Any) -> Any:
        work, outputs = kernel.run(*args, **kwargs), list(tensor_leaves(args[0]))
        if outputs and dict(zip(names, args, strict=False), **kwargs).get("async_op", True):
            # work.wait() may be called on any stream, and the simulator does not see it.
            stream = scheduler.current(outputs[0].device.index)
            stream.completed = stream.last_launch
        if name not in _POINT_TO_POINT:  # gloo's work would give its callbacks the CPU aliases.
            work = _finished_work(outputs).boxed()
        return (args[0], work) if len(op._schema.returns) > 1 else work

    return hidden_from_modes(run)


def _finished_work(result: list[torch.Tensor]) -> Any:
    future = torch.futures.Future[list[torch.Tensor]]()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _on_gloo(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a collective, also in the forms that only NCCL has. Return a transfer's pending work."""
    name = op.overloadpacket.__name__
    names = [argument.name for argument in op._schema.arguments]
    arguments = dict(zip(names, args, strict=False), **kwargs)
    group = _host_group(dist.ProcessGroup.unbox(arguments["process_group"]))
    if "reduce_op" not in arguments:
        arguments = {key: _float8_as_bytes(value) for key, value in arguments.items()}
    first, second = (arguments[key] for key in names[:2])
    if name == "alltoall_":
        _all_to_all(group, first, second)
        return None
    if name == "allgather_" and len({x.shape for x in first[0]}) > 1:
        _all_gather_unevenly(group, first[0], second[0])
        return None
    arguments["process_group"] = group.boxed()
    if name in _ON_ONE_BUFFER:  # NCCL ignores their shapes, and gloo does not.
        arguments |= {k: arguments[k].view(-1) for k in names[:2] if arguments[k].is_contiguous()}
    integer_means = _choose_reduction(arguments, args[0]) if "reduce_op" in arguments else []
    result = op(**arguments)
    work = result[-1] if isinstance(result, tuple) else result
    if name in _POINT_TO_POINT:  # A send must not wait for its receiver.
        return work
    if work is not None:
        dist.Work.unbox(work).wait()
    for total in integer_means:
        total.div_(group.size(), rounding_mode="trunc")
    return None


def _float8_as_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_float8_as_bytes, value))
    is_float8 = isinstance(value, torch.Tensor) and value.dtype in float8_types()
    return value.view(torch.uint8) if is_float8 else value


def _choose_reduction(arguments: dict[str, Any], outputs: Any) -> list[torch.Tensor]:
    """Make gloo reduce as NCCL would. Return the outputs that still have to be divided."""
    reduction = dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name
    if simulator.is_cuda and reduction in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
    if simulator.is_cuda and reduction == "PREMUL_SUM":  # A kernel cannot read its factor.
        raise NeedsRealGpu.for_use_of("ReduceOp.PREMUL_SUM")
    tensors = list(tensor_leaves(outputs))
    if reduction != "AVG" or any(x.is_floating_point() or x.is_complex() for x in tensors):
        return []
    arguments["reduce_op"] = torch.classes.c10d.ReduceOp()  # The default is SUM.
    return tensors


def _all_to_all(group: Any, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
    sizes = [[x.numel() for x in tensors] for tensors in (outputs, inputs)]
    sent = torch.cat([x.flatten() for x in inputs])
    received = sent.new_empty(sum(sizes[0]))
    group.alltoall_base(received, sent, *sizes, dist.AllToAllOptions()).wait()
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part.view(output.shape))


def _all_gather_unevenly(group: Any, outputs: list[torch.Tensor], own: torch.Tensor) -> None:
    outputs[group.rank()].copy_(own)
    for root, output in enumerate(outputs):
        group.broadcast(output, root).wait()


def _host_group(group: Any) -> Any:
    if group not in _host_groups:
        host_group = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        backend = group._get_backend(torch.device(simulator.name))
        host_group._register_backend(HOST, dist.ProcessGroup.BackendType.GLOO, backend)
        _host_groups[group] = host_group
    return _host_groups[group]


def _install_nccl() -> None:
    """Make the back end ``"nccl"`` a gloo group that only the device's tensors reach."""

    class ProcessGroupNCCL(dist.ProcessGroupGloo):
        class Options:
            def __init__(self, is_high_priority_stream: bool = False) -> None:
                self.is_high_priority_stream = is_high_priority_stream
                self.config = types.SimpleNamespace()
                self._timeout = datetime.timedelta(minutes=10)

        def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
            super().__init__(store, rank, size, timeout=(options or self.Options())._timeout)

        def _do_nothing(self, *args: Any) -> None:
            """These configure NCCL's watchdog, which gloo does not have."""

        _add_ephemeral_timeout = _group_start = _group_end = _do_nothing

    for module in (dist, dist.distributed_c10d):
        vars(module).update(ProcessGroupNCCL=ProcessGroupNCCL)
    dist.distributed_c10d._NCCL_AVAILABLE = True
    # This would read DistributedDataParallel's timer for CUDA, which a CPU build lacks.
    logger: Any = dist.Logger
    logger.set_runtime_stats_and_log = lambda self: None
    # NCCL can launch several collectives together. Here each runs when it is called.
    group: Any = dist.ProcessGroup
    group._start_coalescing = lambda self, device: None
    group._end_coalescing = lambda self, device: _finished_work([])
    major, minor, patch = _NCCL_VERSION
    vars(torch._C).update(
        _nccl_version=lambda: major << 32 | minor << 16 | patch, _nccl_version_suffix=lambda: b""
    )


def _install_data_parallel() -> None:
    vars(torch._C).update(
        _broadcast=lambda tensor, devices: [tensor.cuda(device) for device in devices],
        _broadcast_coalesced=lambda tensors, devices, buffer_size: [
            [tensor.cuda(device) for tensor in tensors] for device in devices
        ],
        _scatter=_scatter,
        _gather=_gather,
    )
    vars(torch.cuda.nccl).update(is_available=lambda tensors: False)


def _scatter(tensor: Any, devices: list[int], sizes: Any, dim: int, streams: Any) -> list[Any]:
    chunks = []
    for number, chunk in enumerate(
        tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
    ):
        with torch.cuda.stream(streams[number] if streams else None):
            chunks.append(chunk.cuda(devices[number], non_blocking=True))
    return chunks


def _gather(tensors: list[Any], dim: int, index: int | None) -> Any:
    device = HOST if index == -1 else dispatch.device_at(dispatch.index_of(index))
    return torch.cat([tensor.to(device) for tensor in tensors], dim)
