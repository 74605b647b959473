"""Capture records kernels and their addresses without running them, and replay runs only those."""

import copy

import torch

from . import error, hazard, right

GRAPHS = "torch's notes, CUDA semantics: CUDA Graphs"
CAPTURE = "CUDA Programming Guide: Creating a Graph Using Stream Capture"
NOT_PERMITTED = "operation not permitted when stream is capturing"


def warm_up(step):
    """Run a step on a side stream, so that libraries and optimizers initialize before capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)


@error("pytorch/pytorch 78549", NOT_PERMITTED)
def boolean_mask_during_capture():
    counts = torch.arange(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        counts[counts > 1].sum()  # fault


@boolean_mask_during_capture.corrected
def _():
    counts, graph = torch.arange(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = torch.where(counts > 1, counts, 0).sum()
    graph.replay()
    assert total.item() == 5


@error(GRAPHS, NOT_PERMITTED)
def branch_on_a_tensor_during_capture():
    x = torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        if x.sum() > 0:  # fault
            x.neg_()


@branch_on_a_tensor_during_capture.corrected
def _():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.copy_(torch.where(x.sum() > 0, -x, x))
    graph.replay()
    assert x.tolist() == [-1] * 4


@error(CAPTURE, NOT_PERMITTED)
def synchronize_during_capture():
    x = torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        torch.cuda.synchronize()  # fault


@synchronize_during_capture.corrected
def _():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    graph.replay()
    torch.cuda.synchronize()
    assert x.tolist() == [2] * 4


@error("flagos-ai/FlagGems 4472", f"unless the CPU tensor is pinned|{NOT_PERMITTED}")
def tensor_from_a_list_during_capture():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.tensor([2, 3], device="cuda")  # fault


@tensor_from_a_list_during_capture.corrected
def _():
    host, graph = torch.tensor([2, 3], pin_memory=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shape = host.to("cuda", non_blocking=True)
    host[0] = 5
    graph.replay()
    assert shape.tolist() == [5, 3]


@error("deepseek-ai/DeepEP 62", "capturing stream has unjoined work")
def forked_stream_is_not_joined():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # fault
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)


@forked_stream_is_not_joined.corrected
def _():
    x, side, graph = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert x.tolist() == [2] * 4


@error("pytorch/torchtitan 3534", "dependency created on uncaptured work in another stream")
def capture_waits_for_work_outside_it():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.current_stream().wait_stream(side)  # fault
        x.add_(1)


@capture_waits_for_work_outside_it.corrected
def _():
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        x = torch.ones(4, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        x.add_(1)
    graph.replay()
    assert x.tolist() == [2] * 4


@error("aten/src/ATen/cuda/CUDAGraph.cpp", "must be captured on a non-default stream")
def capture_on_the_default_stream():
    torch.ones(4, device="cuda")
    torch.cuda.CUDAGraph().capture_begin()  # fault


@capture_on_the_default_stream.corrected
def _():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        x.add_(1)
        graph.capture_end()
    graph.replay()
    assert x.tolist() == [2] * 4


@error("pytorch/pytorch 76368", "capturable")
def optimizer_is_not_capturable():
    weight = torch.ones(4, device="cuda")
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.Adam([weight], lr=0.25)
    warm_up(optimizer.step)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()  # fault


@optimizer_is_not_capturable.corrected
def _():
    weight, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam([weight], lr=0.25, capturable=True)
    warm_up(optimizer.step)
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    torch.testing.assert_close(weight.cpu(), torch.full((4,), 0.5), atol=1e-4, rtol=0)


@error("pytorch/pytorch 114844", "AssertionError")
def output_is_rebound_after_capture():
    x, state, graph = torch.ones(4, device="cuda"), {}, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        state["hidden"] = x * 2
    state["hidden"] = torch.zeros(4, device="cuda")
    graph.replay()
    assert state["hidden"].tolist() == [2] * 4  # fault


@output_is_rebound_after_capture.corrected
def _():
    x, state, graph = torch.ones(4, device="cuda"), {}, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        state["hidden"] = x * 2
    state["hidden"].zero_()
    graph.replay()
    assert state["hidden"].tolist() == [2] * 4


@hazard("pytorch/pytorch 174649", "freed")
def input_is_freed_before_replay():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sum()
    x = torch.full((4,), 2.0, device="cuda")
    graph.replay()  # fault


@input_is_freed_before_replay.corrected
def _():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = x.sum()
    x.copy_(torch.full((4,), 2.0, device="cuda"))
    graph.replay()
    assert total.item() == 8


@error(GRAPHS, "AssertionError")
def host_scalar_changes_after_capture():
    x, scale, graph = torch.ones(4, device="cuda"), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * scale
    scale.fill_(3)
    graph.replay()
    assert y.tolist() == [3] * 4  # fault


@host_scalar_changes_after_capture.corrected
def _():
    x, scale, graph = torch.ones(4).cuda(), torch.tensor(2.0).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * scale
    scale.fill_(3)
    graph.replay()
    assert y.tolist() == [3] * 4


@hazard(GRAPHS)
def replay_does_not_wait_for_its_input():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sum()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.fill_(2)  # earlier access
    graph.replay()  # fault


@replay_does_not_wait_for_its_input.corrected
def _():
    x, side, graph = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = x.sum()
    with torch.cuda.stream(side):
        x.fill_(2)
    torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert total.item() == 8


@hazard(GRAPHS)
def captured_download_is_read_before_a_wait():
    host, graph = torch.zeros(4, pin_memory=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    graph.replay()  # earlier access
    host.sum()  # fault


@captured_download_is_read_before_a_wait.corrected
def _():
    host, graph = torch.zeros(4, pin_memory=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    graph.replay()
    torch.cuda.synchronize()
    assert host.sum().item() == 4


@hazard(CAPTURE)
def branches_of_a_graph_race():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)  # earlier access
        x.mul_(3)  # fault
        torch.cuda.current_stream().wait_stream(side)


@branches_of_a_graph_race.corrected
def _():
    x, side, graph = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
        torch.cuda.current_stream().wait_stream(side)
        x.mul_(3)
    graph.replay()
    assert x.tolist() == [6] * 4


@right(GRAPHS)
def capture_runs_nothing():
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        x[1:3].add_(1)
    assert x.tolist() == [0] * 4
    graph.replay()
    graph.replay()
    assert x.tolist() == [0, 2, 2, 0]


@right(GRAPHS)
def graphs_share_a_pool():
    x, first, second = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        hidden = x * 2 + 1
    with torch.cuda.graph(second, pool=first.pool()):
        output = hidden * 2 + 1
    x.fill_(2)
    first.replay()
    second.replay()
    assert output.tolist() == [11] * 4


@right(GRAPHS)
def each_replay_draws_new_random_numbers():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        noise = torch.rand(8, device="cuda")
    draws = []
    for seed in (1, None, 1):
        if seed:
            torch.cuda.manual_seed(seed)
        graph.replay()
        draws.append(noise.tolist())
    assert draws[0] == draws[2] != draws[1]


@right(GRAPHS)
def whole_network_is_captured():
    def train(model, optimizer):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    inputs, labels = torch.randn(4, 3, device="cuda"), torch.tensor([0, 1, 1, 0], device="cuda")
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    graphed, eager = (
        (each, torch.optim.Adam(each.parameters(), lr=0.1, capturable=True))
        for each in (model.cuda(), copy.deepcopy(model))
    )
    warm_up(lambda: train(*graphed))
    train(*eager)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train(*graphed)
    for _ in range(3):
        inputs.normal_()
        graph.replay()
        train(*eager)
    torch.testing.assert_close(model.state_dict(), eager[0].state_dict())


@right(GRAPHS)
def part_of_a_network_is_captured():
    eager = torch.nn.Linear(3, 2).cuda()
    sample = torch.zeros(4, 3, device="cuda")
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (sample,))
    for inputs in torch.randn(2, 4, 3, device="cuda"):
        for model in (graphed, eager):
            model.zero_grad()
            model(inputs).square().sum().backward()
        torch.testing.assert_close(graphed.weight.grad, eager.weight.grad)


@right("torch's aten/src/ATen/cuda/CUDAGraph.cpp", gpus=2)
def graph_is_replayed_while_another_device_is_current():
    x, graph = torch.zeros(2, device="cuda:1"), torch.cuda.CUDAGraph()
    with torch.cuda.device(1), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        y = x + 1
    x.fill_(1)
    graph.replay()
    assert y.tolist() == [2, 2]


@right("torch's documentation of torch.cuda.Event")
def external_event_is_recorded_by_each_replay():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    done, side = torch.cuda.Event(external=True), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        y = x + 1
        done.record()
    graph.replay()
    side.wait_event(done)
    with torch.cuda.stream(side):
        assert y.tolist() == [2, 2]
