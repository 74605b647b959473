"""The entries of random operators repeat, and the suite still checks what they draw."""

import dataclasses

import pytest
import torch
from opcheck.suites import outcome

import devtest
from devtest import op_db
from devtest._base import settings
from devtest.opinfo.ops_decorator import preferred_dtype

BY_NAME = {op.full_name: op for op in op_db}


@pytest.mark.parametrize("op", [op for op in op_db if op.is_random], ids=lambda op: op.full_name)
def test_each_form_repeats_and_leaves_the_generator_alone(op):
    sample = next(op.sample_inputs("cpu", preferred_dtype(op, "cpu")))
    for form in filter(None, (op, op.get_method(), op.get_inplace())):
        results = []
        for seed in (1, 2):
            state = torch.manual_seed(seed).get_state()
            x = sample.input.clone() if torch.is_tensor(sample.input) else sample.input
            results.append(form(x, *sample.args, **sample.kwargs))
            assert torch.equal(state, torch.get_rng_state())
        devtest.assert_close(*results, rtol=0, atol=0)


def test_an_operator_that_is_random_only_for_other_arguments_repeats():
    attention, x = BY_NAME["nn.functional.scaled_dot_product_attention"], torch.randn(2, 9, 4)
    first, second = (attention(x, x, x, dropout_p=0.5) for _ in range(2))
    assert torch.equal(first, second) and not torch.allclose(first, attention(x, x, x))


def test_the_generator_is_restored_after_an_error():
    state = torch.manual_seed(1).get_state()
    with pytest.raises(ValueError, match="between 0 and 1"):
        BY_NAME["nn.functional.dropout"](torch.ones(3), 1.5)
    assert torch.equal(state, torch.get_rng_state())


def test_the_seed_of_the_run_chooses_the_numbers():
    usual = BY_NAME["randn"](9)
    with settings.use_config(settings.run_config()._replace(seed=5)):
        assert not torch.equal(BY_NAME["randn"](9), usual)


def test_gradcheck_accepts_dropout():
    x = torch.randn(20, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(BY_NAME["nn.functional.dropout"], x, check_forward_ad=True)


def test_a_wrong_distribution_fails():
    randn = BY_NAME["randn"]
    wide = dataclasses.replace(
        randn, op=lambda *args, **kwargs: 1.3 * randn(*args, **kwargs), dtypes=[torch.float32]
    )
    kind, text = outcome("samples", wide)
    assert kind == "fail" and "defining property" in text
