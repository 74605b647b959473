import types

import pytest
import torch
from harness import run

import devtest


@pytest.fixture
def ampere(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_tf32_supported", lambda: True)


def runs(*args, only_if=True, **kwargs):
    """Return whether TF32 was on, and the precision, in each run of a test given the arguments."""
    seen, case = [], types.SimpleNamespace(precision=0)

    @devtest.tf32_on_and_off(0.005, only_if=only_if)
    def test(self, device=None, dtype=None):
        seen.append((torch.backends.cuda.matmul.allow_tf32, self.precision))

    test(case, *args, **kwargs)
    assert case.precision == 0
    return seen


def test_a_test_that_could_use_tf32_runs_both_ways(ampere):
    both = [(False, 0), (True, 0.005)]
    assert runs() == runs("cuda:1") == runs(device="cuda", dtype=torch.complex64) == both


def test_any_other_test_runs_once(ampere):
    assert runs("cpu") == runs("cuda", torch.float64) == runs(only_if=False) == [(False, 0)]


def test_a_failure_says_which_run_it_was(ampere):
    @devtest.tf32_on_and_off()
    def test(self):
        assert not torch.backends.cuda.matmul.allow_tf32

    with pytest.raises(AssertionError, match="TF32 was on"):
        test(types.SimpleNamespace())


def test_tf32_on_loosens_comparisons_inside_its_block_only():
    outcomes = run("""
        class T(TestCase):
            def test_it(self):
                with devtest.tf32_on(self, 0.01):
                    self.assertEqual(torch.tensor(1.0), torch.tensor(1.005))
                self.assertNotEqual(torch.tensor(1.0), torch.tensor(1.005))
    """)
    assert outcomes.kinds == {"T.test_it": "pass"}


def test_settings_made_through_either_of_torchs_interfaces_come_back():
    matmul = torch.backends.cuda.matmul
    with devtest.tf32_off():
        torch.set_float32_matmul_precision("medium")
        with devtest.tf32_off():
            assert not matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "medium"
    with devtest.tf32_off():
        matmul.fp32_precision = "tf32"
        with devtest.tf32_off():
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    assert (matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)
