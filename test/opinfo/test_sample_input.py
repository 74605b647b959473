import collections
import weakref

import numpy as np
import pytest
import torch

from devtest import ErrorInput, SampleInput, UsageError

X = torch.ones(2, 11)


def test_both_call_forms_give_the_same_sample():
    natural = SampleInput(X, 3, dim=1).with_metadata(name="a", broadcasts_input=True)
    explicit = SampleInput(X, args=(3,), kwargs={"dim": 1}, name="a", broadcasts_input=True)
    assert vars(natural) == vars(explicit)
    assert natural.output_process_fn_grad(5) == 5
    assert weakref.ref(natural)() is natural


@pytest.mark.parametrize(
    "keywords", [{"dim": 1, "args": ()}, {"dim": 1, "name": "a"}, {"args": [1]}, {"kwargs": []}]
)
def test_malformed_samples_are_refused(keywords):
    with pytest.raises(UsageError, match="SampleInput"):
        SampleInput(X, **keywords)


def test_transform_reaches_nested_tensors_and_dtypes_and_keeps_metadata():
    pair = collections.namedtuple("Pair", "a b")(X, "text")
    sample = SampleInput([X], pair, X.shape, to={"dtype": torch.int8})
    sample.with_metadata(output_process_fn_grad=abs, broadcasts_input=True)
    result = sample.transform(lambda _: torch.is_grad_enabled())
    assert (result.input, result.kwargs) == ([False], {"to": {"dtype": False}})
    assert result.args[0]._asdict() == {"a": False, "b": "text"}
    assert type(result.args[1]) is torch.Size
    assert (result.output_process_fn_grad, result.broadcasts_input) == (abs, True)


def test_numpy_takes_any_tensor():
    conjugate = torch.tensor(1j, requires_grad=True).conj()
    others = X.to(torch.float8_e5m2), X.to_sparse(), conjugate
    sample = SampleInput(X.bfloat16(), *others, dtype=torch.int8).numpy()
    for array in (sample.input, *sample.args[:2]):
        np.testing.assert_array_equal(array, X.numpy(), strict=True)
    assert (sample.args[2], sample.kwargs) == (-1j, {"dtype": np.int8})


def test_noncontiguous():
    sample = SampleInput(X, X.to_sparse(), dtype=torch.int8).noncontiguous()
    assert torch.equal(sample.input, X) and not sample.input.is_contiguous()
    assert sample.args[0].is_sparse and sample.kwargs == {"dtype": torch.int8}


def test_summary():
    assert SampleInput(X, 3, dim=1).summary() == "x float32 (2, 11), strides (11, 1); 3; dim=1"
    sample = SampleInput([X[0, 0], X.to_sparse()], (0,), list(range(10))).with_metadata(name="odd")
    assert ErrorInput(sample, error_regex="").summary() == (
        "x [float32 (), float32 (2, 11), sparse_coo]; (0,); "
        "[0, 1, 2, 3, 4, 5, 6, 7 and 2 more] (odd)"
    )
