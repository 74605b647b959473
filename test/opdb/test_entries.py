"""Properties of the database as a whole."""

import json
import re

import pytest
import torch
from harness import on_torch_2_13, python
from opdb.core_coverage import core_operators, reached_by

import devtest
from devtest import op_db
from devtest.opcheck.adapters import adapt
from devtest.opcheck.samples import as_call
from devtest.opinfo.ops_decorator import preferred_dtype


def test_it_is_large_and_its_names_are_unique():
    assert len({op.name for op in op_db}) >= 400
    assert len({op.formatted_name for op in op_db}) == len(op_db)


def test_the_family_lists_hold_their_operators():
    assert "asinh" in [op.name for op in devtest.unary_ufuncs]
    assert "xlogy" in [op.name for op in devtest.binary_ufuncs]
    assert "sum" in [op.name for op in devtest.reduction_ops]


def test_every_entry_has_a_reference_or_a_verifier():
    assert [op for op in op_db if not (op.ref or op.verify)] == []
    assert sum(op.ref is not None for op in op_db) >= 0.9 * len(op_db)


def test_dtypes_are_verified_only_on_the_cpu():
    assert all(op.has_verified_dtypes("cpu") for op in op_db)
    assert not any(op.has_verified_dtypes("cuda:0") for op in op_db)


class NoTorch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"A reference calls {func}")


@pytest.mark.filterwarnings("ignore")
def test_no_reference_calls_torch():
    for op in (op for op in op_db if op.ref):

        def ref(*args, op=op, **kwargs):
            with NoTorch():
                return op.ref(*args, **kwargs)

        tested = adapt(op, ref)
        for sample in op.sample_inputs("cpu", preferred_dtype(op, "cpu")):
            tested.expected(as_call(sample, tested))


@on_torch_2_13
def test_the_samples_reach_the_core_operators():
    core = core_operators()
    missing = core.difference(*map(reached_by, op_db))
    assert len(core) > 150 and len(missing) <= 0.05 * len(core), sorted(map(str, missing))


def test_importing_it_loads_nothing_heavy_and_draws_no_random_numbers(tmp_path):
    source = """if True:
        import sys, torch
        before, state = set(sys.modules), torch.get_rng_state()
        from devtest import op_db
        assert torch.equal(state, torch.get_rng_state())
        print(*set(sys.modules) - before)
    """
    done = python(tmp_path, "-c", source)
    assert done.returncode == 0, done.stderr
    heavy = ("scipy", "sympy", "torch._dynamo", "torch.testing._internal")
    assert [name for name in done.stdout.split() if name.startswith(heavy)] == []


@pytest.mark.slow
@on_torch_2_13
def test_it_has_every_public_entry_of_torchs_database(tmp_path):
    source = """if True:
        import json
        from torch.testing._internal.common_methods_invocations import op_db
        print(json.dumps([[op.name, op.variant_test_name] for op in op_db]))
    """
    theirs = set(map(tuple, json.loads(python(tmp_path, "-c", source).stdout)))
    ours = {(op.name, op.variant_test_name) for op in op_db}
    left_out = r"jiterator_.*|(.*\.)?_[a-z].*"  # The private ones, but not `__radd__`.
    assert len(theirs) > 600
    assert [entry for entry in theirs - ours if not re.fullmatch(left_out, entry[0])] == []
