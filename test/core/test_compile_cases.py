"""The base classes for tests of ``torch.compile``, with dynamo's and inductor's as the oracle."""

import sys

import pytest
from harness import devtest as devtest_command, load, on_torch_2_13, python, run

import devtest

TESTS = """
import os
from torch._dynamo import config, utils
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch._inductor.runtime.cache_dir_utils import cache_dir

folders = [cache_dir()]

def add_one(x):
    return x + 1

class Dynamo(DynamoBase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls._exit_stack.enter_context(config.patch(verbose=True))

    @devtest.parametrize("n", [1, 2])
    def test_compiles_afresh(self, device, n):
        torch.compile(add_one, backend="eager")(torch.ones(2))
        self.assertEqual(utils.counters["stats"]["unique_graphs"], 1)

    def test_settings(self):
        self.assertTrue(config.nested_graph_breaks and config.verbose)
        self.assertFalse(config.suppress_errors or config.log_compilation_metrics)

class Inductor(InductorBase):
    @devtest.parametrize("n", [1, 2])
    def test_has_an_empty_cache(self, n):
        self.assertTrue(inductor_config.fx_graph_cache and functorch_config.enable_autograd_cache)
        self.assertNotIn(cache_dir(), folders)
        folders.append(cache_dir())

class Later(TestCase):
    def test_settings_are_restored(self):
        self.assertFalse(config.nested_graph_breaks or config.verbose or utils.counters)
        self.assertEqual(cache_dir(), folders[0])

devtest.instantiate_device_type_tests(Dynamo, globals(), only_for="cpu")
devtest.instantiate_parametrized_tests(Inductor)
"""
HEADER = "import torch, devtest\nfrom devtest import TestCase\n"
OUR_BASES = "from devtest import DynamoTestCase as DynamoBase, InductorTestCase as InductorBase\n"
TORCHS_BASES = """
from torch._dynamo.test_case import TestCase as DynamoBase
from torch._inductor.test_case import TestCase as InductorBase
"""


def test_each_test_starts_afresh_and_the_settings_are_restored():
    outcomes = run(OUR_BASES + TESTS)
    assert list(outcomes.kinds.values()) == ["pass"] * 6, outcomes.texts


@on_torch_2_13
@pytest.mark.slow
@pytest.mark.parametrize(
    ("bases", "runner"),
    [
        (TORCHS_BASES, "devtest"),
        (TORCHS_BASES, "torch._inductor.test_case"),
        (OUR_BASES, "torch._inductor.test_case"),
    ],
    ids=["torch's bases", "torch's bases and runner", "torch's runner"],
)
def test_either_frameworks_bases_run_under_either_runner(tmp_path, bases, runner):
    main = f"if __name__ == '__main__':\n from {runner} import run_tests\n run_tests(needs='json')"
    (tmp_path / "test_it.py").write_text(HEADER + bases + TESTS + main)
    for done in (python(tmp_path, "test_it.py"), devtest_command(tmp_path, "run", "test_it.py")):
        printed = done.stdout + done.stderr
        assert done.returncode == 0 and "Ran 6 tests" in printed, printed


@pytest.mark.slow
def test_the_bases_do_not_import_torchs_framework(tmp_path):
    check = "assert 'torch.testing._internal.common_utils' not in sys.modules"
    main = f"import sys\ntry: devtest.run_tests()\nfinally: {check}"
    (tmp_path / "test_it.py").write_text(HEADER + OUR_BASES + TESTS + main)
    done = python(tmp_path, "test_it.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("needs", "status", "summary"),
    [("json", 1, "FAILED (failures=1)"), (("json", "no_such_module"), 0, "OK (skipped=1)")],
)
def test_a_missing_need_skips_every_test(monkeypatch, capsys, needs, status, summary):
    module = load("class T(TestCase):\n def test(self): self.fail()", __file__="test_it.py")
    monkeypatch.setitem(sys.modules, "__main__", module)
    with pytest.raises(SystemExit) as stop:
        devtest.run_tests(["test_it.py"], needs=needs)
    assert stop.value.code == status
    assert summary in capsys.readouterr().err
