import copy
import io
import logging

import pytest
import torch

import devtest


def two(**options):
    a, b = torch.tensor([1.0, 2.0], **options), torch.tensor([3.0, 5.0], **options)
    return devtest.TwoTensor(a, b)


def halves(x):
    return x.a.tolist(), x.b.tolist()


def test_each_operator_runs_on_both_tensors():
    x = two()
    assert halves(torch.cat([x, torch.ones(1)]) * 2) == ([2, 4, 2], [6, 10, 2])
    values, indices = x.sort(descending=True)
    assert (halves(values), indices.dtype) == (([2, 1], [5, 3]), torch.int64)
    assert x.sum().item() == 3 and x.get_elem_a() is x.a
    assert halves((devtest.TwoTensor(x, x + 1) * 2).b) == ([4, 6], [8, 12])


def test_views_and_writes_alias_as_on_plain_tensors():
    x = two()
    view = x[1:]
    assert view.add_(1) is view and view.storage_offset() == 1
    assert view.untyped_storage() is x.untyped_storage()
    assert halves(x) == ([1, 3], [3, 6])
    assert halves(torch.neg(x, out=two())) == ([-1, -3], [-3, -6])


def test_autograd_gives_a_gradient_for_each_tensor():
    x = devtest.TwoTensor(a=torch.tensor([1.0]), b=torch.tensor([4.0]), requires_grad=True)
    (x * x).sum().backward()
    assert halves(x.grad) == ([2], [8])


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("shape", torch.ones(3)),
        ("dtype", torch.ones(2).double()),
        ("device", torch.ones(2, device="meta")),
        ("requires_grad", torch.ones(2, requires_grad=True)),
        ("stride", torch.ones(4)[::2]),
        ("storage_offset", torch.ones(3)[1:]),
    ],
)
def test_the_two_tensors_may_differ_only_in_values(name, other):
    with pytest.raises(AssertionError, match=f"differ in {name}"):
        devtest.TwoTensor(torch.ones(2), other)


def test_it_is_saved_and_copied():
    file = io.BytesIO()
    torch.save(two(), file)
    with torch.serialization.safe_globals([devtest.TwoTensor]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert halves(loaded) == halves(copy.deepcopy(two())) == halves(two())


def test_the_mode_changes_only_factories():
    plain = torch.ones(2)
    with devtest.TwoTensorMode():
        made, derived = torch.full((2,), 7), plain + 1
    assert halves(made) == ([7, 7], [7, 7]) and made.a is not made.b
    assert type(derived) is torch.Tensor


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_an_input_and_is_built_under_compile(dynamic):
    cls = devtest.TwoTensor

    def function(x, y):
        return x * x + cls(y, y * 2)

    x = two().requires_grad_()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    result = compiled(x, torch.ones(2))
    result.sum().backward()
    assert (halves(result), halves(x.grad)) == (([2, 5], [11, 27]), ([2, 4], [6, 10]))


@pytest.mark.slow
def test_its_own_code_is_not_compiled_after_a_graph_break():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x.t_().view(2)

    compiled = torch.compile(lambda x: eager(x), backend=lambda g, _: graphs.append(g) or g)
    assert halves(compiled(two()[None])) == halves(two())
    assert graphs == []


@pytest.mark.slow
def test_export_records_its_construction():
    cls = devtest.TwoTensor

    class Model(torch.nn.Module):
        def forward(self, x):
            return cls(x, x + 1) * 2

    exported = torch.export.export(Model(), (torch.zeros(2),), strict=False)
    assert halves(exported.module()(torch.ones(2))) == ([2, 2], [4, 4])


def test_the_log_numbers_tensors_in_the_order_of_their_appearance():
    x = devtest.LoggingTensor(torch.ones(2), requires_grad=True)
    with devtest.capture_logs() as lines:
        devtest.log_input("x", x)
        torch.cat([x, torch.add(x, torch.tensor(1.0), alpha=2)])
    x + 1
    assert lines == [
        "$0: f32[2] = input('x')",
        "$1: f32[2] = torch._ops.aten.add.Tensor($0, tensor(1.), alpha=2)",
        "$2: f32[4] = torch._ops.aten.cat.default(['$0', '$1'])",
    ]
    assert repr(x) == "LoggingTensor(tensor([1., 1.]), requires_grad=True)"


def test_the_mode_logs_plain_tensors_with_their_stacks_and_restores_the_logger():
    logger, x = logging.getLogger("LoggingTensor"), torch.ones(3)
    before = logger.level, logger.propagate, logger.handlers[:]
    with devtest.capture_logs_with_logging_tensor_mode(python_tb=True) as (lines, stacks):
        x.sum()
    assert lines == ["$1: f32[] = torch._ops.aten.sum.default($0)"]
    assert [__file__ in {frame["filename"] for frame in stack} for stack in stacks] == [True]
    assert (logger.level, logger.propagate, logger.handlers) == before


def test_a_reentrant_tensor_lets_autograd_see_the_inner_tensor():
    inner = torch.ones(2, requires_grad=True)
    assert (devtest.LoggingTensorReentrant(inner) * 2).elem.grad_fn is not None
    assert (devtest.LoggingTensor(inner) * 2).elem.grad_fn is None
