"""CUDA graphs: capturing the work of some streams, and replaying it on the same memory.

A GPU runs nothing during a capture. Here the kernels do run, since only that gives the shapes of
their results. When the capture ends, what they overwrote is restored, and their floating-point
results become NaN until the first replay. The rules are those of "CUDA Graphs" in torch's manual.
"""

import itertools
import weakref
from typing import Any, NamedTuple, Self

import torch

from devtest.sim import dispatch, memory
from devtest.sim.dispatch import Function, hidden_from_modes, simulator
from devtest.sim.memory import HostBuffer
from devtest.sim.races import Geometry
from devtest.sim.status import needing_a_gpu, status
from devtest.sim.streams import Clock, Timeline, scheduler

_pool_numbers = itertools.count(1)


class _Node(NamedTuple):
    """One captured kernel or copy."""

    op: object
    site: dispatch.CallSite
    accesses: list[tuple[weakref.ref[HostBuffer], Geometry, bool, bool]]
    """As in a ``KernelCall``, and whether a graph's own pool has the memory."""
    replay: Function


class GraphCapture:
    """A capture that has begun on the stream ``origin``."""

    def __init__(self, origin: Timeline) -> None:
        self.origin = origin
        self.streams: dict[Timeline, Clock] = {}
        """Each stream that is being captured, and what it had waited for before that."""
        self.nodes: list[_Node] = []
        self.has_failed = self.has_ended = False
        self._saved_memory: dict[HostBuffer, bytes] = {}
        self._saved_generators: dict[torch.Generator, torch.Tensor] = {}
        self._results: dict[int, torch.Tensor] = {}
        self.join(origin)
        scheduler.join_all(origin)  # Captured work cannot race with what was queued before it.

    def join(self, timeline: Timeline) -> None:
        """Capture a stream too, since it has waited for one that is being captured."""
        if not (self.has_ended or timeline.capture):
            timeline.capture = self
            self.streams[timeline] = dict(timeline.waited_for)

    def forbid(
        self, what: str, error: str = "operation not permitted when stream is capturing"
    ) -> None:
        if not self.has_ended:
            self.has_failed = True
            raise torch.AcceleratorError(
                f"{simulator.title} error: {error}\nA graph cannot hold this call: {what}."
            )

    def save_memory(self, buffer: HostBuffer) -> None:
        if buffer.capture is not self and buffer not in self._saved_memory:
            self._saved_memory[buffer] = bytes(memory.bytes_of(buffer.host))

    def save_generator(self, generator: torch.Generator) -> None:
        self._saved_generators.setdefault(generator, generator.get_state())

    def add(self, op: object, accesses: list[Any], replay: Function) -> None:
        weak = [(weakref.ref(b), view, w, b.capture is not None) for b, view, w in accesses]
        self.nodes.append(_Node(op, dispatch.call_site(), weak, replay))
        for buffer, _, _ in accesses:
            if buffer.capture is self and buffer.tensor.is_floating_point():
                self._results[id(buffer.tensor)] = buffer.tensor

    def end(self) -> list[_Node]:
        """Undo the work, and return it. Raise if a stream that was forked has not been joined."""
        self.has_ended = True
        origin, nodes, self.nodes = self.origin, self.nodes, []
        seen = origin.clock()
        unjoined = [s for s in self.streams if s.last_launch > max(seen.get(s, 0), s.completed)]
        for stream, clock in self.streams.items():
            stream.capture, stream.completed, stream.waited_for = None, stream.last_launch, clock
        while self._saved_memory:
            buffer, data = self._saved_memory.popitem()
            if len(data) == buffer.host.nbytes():
                memory.bytes_of(buffer.host)[:] = data
        for generator, state in self._saved_generators.items():
            generator.set_state(state)
        while self._results:
            _, tensor = self._results.popitem()
            memory.fill_uninitialized(tensor.untyped_storage(), tensor.dtype)
        if unjoined and not self.has_failed:
            raise torch.AcceleratorError(
                f"{simulator.title} error: capturing stream has unjoined work\nMake "
                f"the capturing stream wait for {unjoined[0]} before the capture ends."
            )
        return nodes


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_numbers)


def is_current_stream_capturing() -> bool:
    return scheduler.current(dispatch.index_of(None)).capture is not None


class Graph:
    """``torch.cuda.CUDAGraph``. Every graph keeps its memory to itself, whatever its pool."""

    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._capture: GraphCapture | None = None
        self._nodes: list[_Node] | None = None
        self._pool, self._index = graph_pool_handle(), 0

    def pool(self) -> tuple[int, int]:
        return self._pool

    def capture_begin(
        self, pool: tuple[int, int] | None = None, *args: Any, **options: Any
    ) -> None:
        stream = scheduler.current(dispatch.index_of(None))
        if self._nodes is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
                "create a new instance."
            )
        if not stream.stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if stream.capture:
            stream.capture.forbid("another capture begins")
        self._capture, self._pool = GraphCapture(stream), pool or self._pool
        self._index = stream.index

    def capture_end(self) -> None:
        if (capture := self._capture) is None:
            raise RuntimeError("capture_end() was called without capture_begin().")
        self._capture = None
        nodes = hidden_from_modes(capture.end)()
        # After a failed capture, CUDA raises here too. That would hide the error that explains it.
        self._nodes = None if capture.has_failed else nodes

    def replay(self) -> None:
        if self._nodes is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with torch.accelerator.device_index(self._index):
            hidden_from_modes(_replay)(self._nodes)

    def instantiate(self) -> None:
        """Do nothing: a graph can be replayed as soon as it is captured."""

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Do nothing: a replay draws new numbers from every generator."""

    def enable_debug_mode(self) -> None:
        """Do nothing: only ``debug_dump`` needs it."""

    debug_dump = raw_cuda_graph = raw_cuda_graph_exec = needing_a_gpu("Inspecting a CUDAGraph")


class AcceleratorGraph(Graph):
    """``torch.accelerator.Graph``, which is also a context manager."""

    def __init__(self, keep_graph: bool = False, **options: Any) -> None:
        super().__init__(keep_graph)

    def __enter__(self) -> Self:
        scheduler.synchronize_device()
        self.capture_begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self.capture_end()


def _replay(nodes: list[_Node]) -> None:
    if status.is_unusable:
        status.raise_error()
    stream = scheduler.current(dispatch.index_of(None))
    if stream.capture:
        stream.capture.forbid("another graph is replayed")
    launch = stream.launch("CUDAGraph.replay")
    for node in nodes:
        for reference, geometry, is_write, is_in_pool in node.accesses:
            if buffer := reference():
                buffer.add(launch, geometry, is_write)
            elif not is_in_pool and geometry[0].numel():
                raise RuntimeError(
                    f"The graph uses a tensor of shape {tuple(geometry[0])} that has been freed, "
                    f"in {node.op} at {dispatch.format_site(node.site)}. A graph replays the "
                    "addresses that it captured. Keep its inputs, and copy_ new values into them."
                )
        node.replay()
