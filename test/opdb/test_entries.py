import numpy as np
import pytest
import torch

import devtest

every_op = pytest.mark.parametrize("op", devtest.op_db, ids=lambda op: op.full_name)


def widened(array):
    array = np.asarray(array)
    return array.astype(np.result_type(array, np.float64))


def test_the_families_are_parts_of_the_database():
    names = [op.formatted_name for op in devtest.op_db]
    assert len(set(names)) == len(names)
    assert {"asinh", "atan2", "topk", "xlogy"} <= set(names)
    assert "asinh" in [op.name for op in devtest.unary_ufuncs]
    assert "xlogy" in [op.name for op in devtest.binary_ufuncs]


@every_op
def test_cpu_dtypes_are_true(op):
    assert set(devtest.get_supported_dtypes(op.op, op.sample_inputs_func, "cpu")) == op.dtypesIfCPU


@every_op
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_reference_agrees_in_every_dtype(op):
    for dtype in op.supported_dtypes("cpu"):
        for sample in op.reference_inputs("cpu", dtype):
            actual = op(sample.input, *sample.args, **sample.kwargs)
            exact = sample.transform(lambda x: widened(devtest.SampleInput(x).numpy().input))
            expected = op.ref(exact.input, *exact.args, **exact.kwargs)
            pairs = zip(actual, expected, strict=True) if isinstance(actual, tuple) else None
            for a, e in pairs or [(actual, expected)]:
                e = torch.tensor(np.array(e)).to(a.dtype)
                torch.testing.assert_close(
                    a, e, equal_nan=True, msg=lambda text, s=sample: f"{text}\n{s.summary()}"
                )


@every_op
def test_gradients_and_aliases(op):
    forward = op.supports_forward_ad
    for sample in op.sample_inputs("cpu", torch.float64, requires_grad=True):
        arguments = (sample.input, *sample.args)

        def call(*arguments, function=op, sample=sample):
            return function(*arguments, **sample.kwargs)

        assert devtest.gradcheck(call, arguments, check_forward_ad=forward)
        assert devtest.gradgradcheck(call, arguments, check_fwd_over_rev=op.supports_fwgrad_bwgrad)
        for alias in op.aliases:
            assert torch.equal(call(*arguments, function=alias), call(*arguments))


@pytest.mark.parametrize("op", [op for op in devtest.op_db if op.error_inputs_func], ids=repr)
def test_error_inputs_raise(op):
    errors = list(op.error_inputs("cpu"))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex or None):
            op(sample.input, *sample.args, **sample.kwargs)
