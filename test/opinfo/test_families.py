import pytest
import torch

import devtest
from devtest import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo

DTYPES = devtest.get_all_dtypes()


def finite_values(tensors):
    values = torch.cat([torch.as_tensor(x).flatten().to(torch.cdouble) for x in tensors])
    return values[values.isfinite()]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unary_inputs_stay_in_the_domain(dtype):
    op = UnaryUfuncInfo("log", domain=(0, 5), reference_numerics_filter=(lambda x: x == 2, 3))
    samples = list(op.reference_inputs("cpu", dtype, requires_grad=True))
    differentiable = dtype.is_floating_point or dtype.is_complex
    assert all(s.input.is_leaf and s.input.requires_grad == differentiable for s in samples)
    values = finite_values(s.input for s in samples).real
    assert values.min() > (0 if differentiable else -1) and values.max() < 5
    assert 2 not in finite_values(s.input for s in samples[3:])


def test_unary_reference_inputs_have_edge_cases_as_far_as_the_operator_allows():
    def names(dtype, **keywords):
        return {s.name: s for s in UnaryUfuncInfo("neg", **keywords).reference_inputs("cpu", dtype)}

    found = names(torch.float32, sample_kwargs=lambda *_: ({"a": 1}, {}))
    assert found["non-finite values"].input.isnan().any()
    assert found["large values"].input.max() > 1e19
    assert found["expanded"].input.stride(1) == 0 and found["expanded"].kwargs == {"a": 1}
    assert names(torch.float16)["large values"].input.isfinite().all()
    tame = names(torch.cfloat, handles_large_floats=False, handles_complex_extremal_values=False)
    assert not {"large values", "non-finite values"} & set(tame)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_binary_inputs_honour_each_operands_keywords(dtype):
    op = BinaryUfuncInfo(
        "div",
        dtypes=DTYPES,
        lhs_make_tensor_kwargs={"low": 0},
        rhs_make_tensor_kwargs={"exclude_zero": True},
        supports_two_python_scalars=True,
    )
    samples = list(op.reference_inputs("cpu", dtype))
    assert finite_values(s.input for s in samples).real.min() >= 0
    assert 0 not in finite_values(s.args[0] for s in samples)
    kinds = {(torch.is_tensor(s.input), torch.is_tensor(s.args[0])) for s in samples}
    assert len(kinds) == 4
    assert list(op.error_inputs("cpu")) == []


def test_broadcasts_input_is_true_when_the_output_is_larger():
    samples = list(BinaryUfuncInfo("add", dtypes=DTYPES).sample_inputs("cpu", torch.float32))
    grows = [(s.input + s.args[0]).shape != s.input.shape for s in samples]
    assert [s.broadcasts_input for s in samples] == grows
    assert set(grows) == {False, True}


@pytest.mark.parametrize(("name", "multiple"), [("sum", True), ("argmax", False)])
def test_reduction_samples_run(name, multiple):
    op = ReductionOpInfo(name, dtypes=DTYPES, supports_multiple_dims=multiple)
    samples = list(op.sample_inputs("cpu", torch.float32))
    assert {op(s.input, **s.kwargs).ndim for s in samples} == {0, 1, 2, 3, 4}
    assert any(isinstance(s.kwargs.get("dim"), tuple) for s in samples) == multiple


def test_reduction_samples_take_further_arguments():
    def quantiles(tensor, dim=None, keepdim=False):
        yield (0.5,), {"interpolation": "lower"}

    op = ReductionOpInfo(
        "quantile", dtypes=DTYPES, supports_multiple_dims=False, generate_args_kwargs=quantiles
    )
    samples = list(op.sample_inputs("cpu", torch.float32, True))
    assert {op(s.input, *s.args, **s.kwargs).requires_grad for s in samples} == {True}
    assert {s.kwargs["interpolation"] for s in samples} == {"lower"}
