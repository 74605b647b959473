"""In the zoos whose families have a ``sweep``, the bugs are real and the right kernels right."""

import importlib

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs CUDA, real or simulated", allow_module_level=True)

from zoo.library.common import FLOATS, Draw, as_tuple, assert_agrees, assert_close, column_major

pytestmark = pytest.mark.zoo

FAMILIES = [
    (zoo, family)
    for zoo in ("serving", "signals", "applied")
    for part in ("torch_kernels", "triton_kernels")
    for family in importlib.import_module(f"zoo.{zoo}.{part}").FAMILIES
]
CASES = [
    pytest.param(family, case, id=f"{zoo}-{case.name}")
    for zoo, family in FAMILIES
    for case in family.CASES
]
BUGS = [each for each in CASES if each.values[1].is_bug]
RIGHTS = [each for each in CASES if not each.values[1].is_bug]
LAYOUTS = (
    torch.clone,
    lambda t: column_major(t.clone()) if t.dim() > 1 else t.clone(),
    lambda t: torch.stack([t, t], -1)[..., 1],
)


def device_of(case):
    return case.options.get("device", "cpu")


def on_cpu(args):
    return [a.cpu().clone() if torch.is_tensor(a) else a for a in args]


def assert_forward(case, args):
    """Compare the outputs, and the arguments after the call."""
    copies = on_cpu(args)
    assert case.options["valid"](*copies)
    actual, expected = case.op(*args), case.options["torch_ref"](*copies)
    for a, e in zip((*as_tuple(actual), *args), (*as_tuple(expected), *copies), strict=True):
        if torch.is_tensor(a):
            assert_close(a, e)


@pytest.mark.parametrize(("family", "case"), BUGS)
def test_witness_shows_bug(family, case):
    def twin(*args):
        assert case.options["valid"](*on_cpu(args))
        return case.twin(*args)

    with pytest.raises((AssertionError, RuntimeError)):
        case.witness(case.op, device_of(case))
    case.witness(twin, device_of(case))


@pytest.mark.parametrize(("family", "case"), CASES)
def test_samples_pass(family, case):
    for args in case.samples(device_of(case), torch.float32):
        assert_forward(case, args)


@pytest.mark.parametrize(("family", "case"), RIGHTS)
def test_right_kernel_passes_witnesses(family, case):
    for _, witness in family.BUGS.values():
        witness(case.op, device_of(case))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("family", "case"), RIGHTS)
def test_right_kernel_agrees(family, case, dtype):
    for size in (1, 33, 130):
        for args in family.sweep(Draw(device_of(case), dtype), size):
            for layout in LAYOUTS:
                laid = [layout(a) if torch.is_tensor(a) else a for a in args]
                assert_forward(case, laid)
                if wrt := getattr(family, "WRT", ()):
                    assert_agrees(case.op, family.reference, laid, wrt)
