"""Prints, as JSON, what comes of the same templates under torch's framework and under devtest.

It is a script because importing torch's framework changes the process.
"""

import functools
import itertools
import json
import sys
import tempfile
import types
import unittest
from pathlib import Path

import torch
from harness import Outcomes
from torch.testing._internal import common_device_type, common_dtype, common_utils
from torch.testing._internal.common_modules import module_db, modules
from torch.testing._internal.common_optimizers import optim_db, optims
from torch.testing._internal.opinfo import core

import devtest
from devtest._base import settings

PEER = types.SimpleNamespace(**vars(common_utils) | vars(common_device_type))
HALF, FLOAT, INT = torch.float16, torch.float32, torch.int8


def operator(name, dtypes, count=3, **fields):
    def samples(op, device, dtype, requires_grad, **kwargs):
        return (core.SampleInput(torch.tensor(n, dtype=dtype), name=str(n)) for n in range(count))

    dtypes = common_dtype.custom_types(*dtypes)
    return core.OpInfo(name, dtypes=dtypes, sample_inputs_func=samples, **fields)


def operators():
    loose = PEER.toleranceOverride({HALF: PEER.tol(2, 0)})
    replaced = PEER.toleranceOverride({FLOAT: PEER.tol(2, 0)})
    return [
        operator("neg", [HALF, FLOAT], decorators=[replaced, loose]),
        operator("abs", [INT, FLOAT], dtypesIfCUDA=common_dtype.custom_types(HALF)),
        operator("sign", [INT], count=0),
        operator(
            "sin",
            [HALF, FLOAT],
            skips=[
                core.DecorateInfo(unittest.expectedFailure, "T", "test_loose", dtypes=[HALF]),
                core.DecorateInfo(unittest.skip("no"), "T", "test_any", device_type="cpu"),
                core.DecorateInfo(unittest.skip("no"), "T", "test_any_typo"),
            ],
        ),
    ]


class twice(PEER._TestParametrizer):
    """A user's own parametrizer, whose wrapper takes no other keyword and sets an attribute."""

    def _parametrize_test(self, test, generic_cls, device_cls):
        @functools.wraps(test)
        def wrapper(self, n):
            test(self, n=2 * n)

        label = f"{generic_cls.label}_{device_cls.get_primary_device()}"
        yield unittest.expectedFailure(wrapper), label, {"n": 1}, lambda arguments: []


class vendors_ops(PEER.ops):
    """A subclass, which devtest cannot replace by its own decorator."""


def template(a, b, base):
    """Return a class in which each test takes some decorators from ``a``, and some from ``b``."""
    ops = operators()
    xfail_one = core.XFailRule(
        op_match_fn=lambda device, op: op.name == "abs",
        sample_match_fn=lambda device, sample: sample.name == "1",
    )

    class T(base):
        label = "mine"

        @a.ops(ops)
        def test_loose(self, device, dtype, op):
            self.assertEqual(1.0, 2.0)

        @a.ops(ops, dtypes=b.OpDTypes.any_one)
        def test_any(self, device, dtype, op):
            for sample in op.sample_inputs(device, dtype):
                op(sample.input)

        @a.ops(ops, allowed_dtypes=[torch.bool])
        def test_no_dtype(self, device, dtype, op): ...

        @a.ops(ops, dtypes=a.OpDTypes.none, allowed_dtypes=[FLOAT])
        def test_none_allowed(self, device, op): ...

        @core.sample_skips_and_xfails([xfail_one])
        @b.skipOps({a.skip("sin")})
        @vendors_ops(ops, dtypes=a.OpDTypes.supported)
        def test_subclass(self, device, dtype, op):
            for sample, subtest, rule in op.sample_inputs(device, dtype, use_subtests=True):
                with subtest(self), rule(self):
                    self.assertEqual(float(sample.name == "1"), 0.0)

        @b.skipOps({a.xfail("neg"), a.skip("abs", dtypes=(INT,))})
        @a.ops(ops[:2])
        def test_skip_ops(self, device, dtype, op):
            self.assertEqual(op.name, "abs")

        @core.sample_skips_and_xfails([xfail_one])
        @a.ops(ops[:2], allowed_dtypes=[FLOAT])
        def test_rules(self, device, dtype, op):
            for sample, subtest, rule in op.sample_inputs(device, dtype, use_subtests=True):
                with subtest(self), rule(self):
                    self.assertNotEqual(sample.name, "1")

        @a.parametrize("x", [1, b.subtest(2, "two", [unittest.expectedFailure])])
        @b.ops(ops[:1], dtypes=a.OpDTypes.none)
        @a.parametrize("y, z", [b.subtest((1, "a"), decorators=[b.onlyCUDA]), (1.5, None)])
        def test_stacked(self, device, op, x, y, z):
            self.assertEqual(x, 1)

        @a.reparametrize(b.parametrize("x", range(3)), lambda name, given: [(f"r{name}", given)])
        @b.decorateIf(unittest.skip("no"), lambda given: given["x"] == 1)
        def test_adapted(self, x): ...

        @a.precisionOverride({HALF: 2})
        @b.dtypesIfCUDA(INT)
        @a.dtypesIfCPU(HALF, FLOAT)
        @b.dtypes(torch.bool)
        def test_dtypes(self, device, dtype):
            self.assertEqual(1.0, 2.0)

        @PEER.dtypes()
        def test_empty(self, device, dtype): ...

        @a.dtypes((HALF, INT))
        @b.largeTensorTest("1000000GB")
        def test_large(self, device, dtypes): ...

        @a.deviceCountAtLeast(1)
        @b.skipCUDAIf(True, "no")
        def test_devices(self, devices):
            self.assertEqual(devices, ["cpu"])

        @a.parametrize("x", [1])
        @optims([info for info in optim_db if info.name == "SGD"])
        def test_optim(self, device, dtype, optim_info, x):
            self.assertIs(optim_info.optim_cls, torch.optim.SGD)

        @modules([info for info in module_db if info.name == "nn.BatchNorm1d"], [FLOAT])
        def test_module(self, device, dtype, module_info, training):
            self.assertTrue(training)

        @common_utils.swap([True])
        def test_swap(self):
            self.assertTrue(torch.__future__.get_swap_module_params_on_conversion())

        @twice()
        def test_own(self, n):
            self.assertEqual(n, 1)

    return T


def small_template(a, **members):
    ops = vendors_ops if a is PEER else a.ops

    class T(devtest.TestCase):
        @ops(operators()[:2], allowed_dtypes=[HALF, FLOAT])
        def test_op(self, device, dtype, op):
            self.assertIn(dtype, op.supported_dtypes(device))
            for sample in op.sample_inputs(device, dtype):
                self.assertNotEqual(sample.name, "1")

        @a.dtypesIfCUDA(INT)
        @a.dtypes(FLOAT)
        @a.onlyCUDA
        def test_cuda(self, device, dtype): ...

        @a.onlyMPS
        def test_mps(self, device): ...

    for name, value in members.items():
        setattr(T, name, value)
    return T


def run(generator, cls, **config):
    scope, result = {"T": cls}, Outcomes()
    with settings.use_config(settings.RunConfig(**config)):
        generator.instantiate_device_type_tests(cls, scope, only_for="cpu")
        for generated in scope.values():
            unittest.TestLoader().loadTestsFromTestCase(generated).run(result)
    return result


def outcomes(generator, cls, **config):
    """Return each test's outcome. torch's ``@ops`` turns a failure into an error."""
    kinds = run(generator, cls, **config).kinds
    return {name.rpartition(".")[2]: kind.replace("error", "fail") for name, kind in kinds.items()}


def configured(generator, a, base):
    base.set_test_configs(
        op_allowlist=["abs"],
        op_overrides={"abs": [core.DecorateInfo(unittest.expectedFailure, device_type="cuda")]},
        test_exclusions={"T": ["test_mps"]},
    )
    try:
        return outcomes(generator, small_template(a, bypass_device_restrictions=True))
    finally:
        base.set_test_configs()


def main(folder):
    found = {"torch": outcomes(PEER, template(PEER, PEER, PEER.TestCase)), "mixes": {}}
    sides = {"torch": PEER, "devtest": devtest}
    for names in itertools.product(sides, repeat=3):
        a, b, base = (sides[name] for name in names)
        found["mixes"][" ".join(names)] = outcomes(devtest, template(a, b, base.TestCase))
    bases = (PEER.CPUTestBase, devtest.get_device_type_test_bases()[0])
    found["configured on torch"] = configured(PEER, PEER, PEER.CPUTestBase)
    found["configured"] = [configured(devtest, a, base) for a in sides.values() for base in bases]
    file = folder / "expected.toml"
    file.write_text(
        'device = "cpu"\nalso_runs = "cuda"\n[[xfail]]\nop = "abs"\nsample = 1\nreason = "a bug"'
    )
    for name, a in sides.items():
        found[name + " texts"] = list(run(devtest, small_template(a)).texts.values())
        found[name + " sample 2"] = outcomes(devtest, small_template(a), sample=2)
        found[name + " expected"] = outcomes(devtest, small_template(a), expectations=str(file))
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
