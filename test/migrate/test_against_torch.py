"""The tables of names against the installed torch, and a mixed file before and after."""

import pytest
from harness import on_torch_2_13, python

AUDIT = """
import importlib, importlib.util, inspect
import devtest
from torch.testing._internal.common_utils import TestCase
from devtest.migrate import names

modules = [importlib.import_module(m) for m in names.REPLACED if importlib.util.find_spec(m)]
TWO_FORMS = {"requires_gpu", "with_comms"}  # devtest's serves as both of torch's.
for name in sorted(names.COUNTERPARTS - TWO_FORMS - {"FakeProcessGroup"}):  # That is torch's own.
    homes = [m for m in modules if f"{m.__name__}.{name}" not in names.HOMONYMS]
    values = [vars(module)[name] for module in homes if name in vars(module)]
    defined = [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
    strays = [v for v in defined if not v.__module__.startswith(("torch.testing", "unittest"))]
    if len(set(defined)) > 1 or strays:
        print("means something else:", name)
    entries = [v[0] for v in values if isinstance(v, list) and v and not defined]
    if any(hasattr(entry, "decorators") for entry in entries) and name not in names.DATABASES:
        print("a database:", name)
bases = [getattr(devtest, name) for name in names.BASE_CLASSES & names.COUNTERPARTS]
for member in names.BASE_MEMBERS | names.GENERATOR_MEMBERS:
    if any(hasattr(base, member) for base in bases):
        print("no longer missing:", member)
for name in sorted(names.COUNTERPARTS - names.BASE_CLASSES):
    theirs = [vars(module)[name] for module in modules if name in vars(module)]
    if any(inspect.isclass(each) and issubclass(each, TestCase) for each in theirs):
        print("a base class:", name)
"""

MIXED = """
import unittest
import torch
import torch.distributed as dist
from torch.testing._internal import common_device_type
from torch.testing._internal.common_utils import (
    TestCase, instantiate_parametrized_tests, parametrize, run_tests, subtest, swap,
)
from torch.testing._internal.common_device_type import skipCPUIf
from torch.testing._internal.distributed._tensor.common_dtensor import (
    DTensorTestBase, PG_BACKEND, with_comms,
)

@instantiate_parametrized_tests
class Ranks(DTensorTestBase):
    world_size, device_type = 1, "cpu"

    @parametrize("n", [1, subtest(2, decorators=[unittest.skip("no")])])
    @with_comms
    def test_size(self, n):
        self.assertEqual(dist.get_world_size(), n)

    @skipCPUIf(True, "no")
    def test_skipped(self):
        self.fail()

class Loose(DTensorTestBase):
    world_size = 1

    @common_device_type.precisionOverride({torch.float32: 0.5})
    @common_device_type.dtypes(torch.float32)
    def test_tolerance(self, device, dtype):
        self.assertEqual(torch.tensor(1.0), torch.tensor(1.25))

class Plain(TestCase):
    @swap([True])
    @parametrize("n", [1, 2])
    def test_swap(self, n):
        self.assertEqual(n, 1)

common_device_type.instantiate_device_type_tests(Loose, globals(), only_for="cpu")
instantiate_parametrized_tests(Plain)
if __name__ == "__main__":
    run_tests()
"""


@pytest.mark.slow
def test_the_tables_agree_with_both_frameworks(tmp_path):
    done = python(tmp_path, "-c", AUDIT)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@on_torch_2_13
@pytest.mark.slow
def test_a_mixed_file_ends_as_it_did(tmp_path, migrate):
    def outcomes():
        lines = python(tmp_path, "test_it.py", "-v").stderr.splitlines()
        return sorted(line for line in lines if line.startswith(("FAIL: ", "ERROR: ", "FAILED")))

    (tmp_path / "test_it.py").write_text(MIXED)
    before = outcomes()
    assert before[0].startswith("FAIL: test_swap_swap_True_n_2 ")
    assert before[1:] == ["FAILED (failures=1, skipped=2)"]
    after, _ = migrate(MIXED)
    assert "import devtest as common_device_type" in after
    assert "from devtest import (\n    TestCase,\n    instantiate_parametrized_tests," in after
    assert outcomes() == before
