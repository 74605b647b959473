"""``devtest check`` on modules and optimizers."""

import re
import shlex

import pytest
from harness import devtest, python_on_cuda

ENTRIES = """
import torch
from devtest import FunctionInput, ModuleInfo, ModuleInput, OptimizerInfo, OptimizerInput, op_db

class Twice(torch.nn.Module):
    def forward(self, x, factor=2):
        return x * factor

class Thrice(Twice): ...

class Descent(torch.optim.SGD): ...

def inputs(reference_fn=None):
    def make(info, device, dtype, requires_grad, training):
        x = torch.rand(3, 5, device=device, dtype=dtype, requires_grad=requires_grad)
        return [ModuleInput(FunctionInput(), FunctionInput(x=x), reference_fn=reference_fn)]
    return make

ALL = [
    *(op for op in op_db if op.name == "asinh"),
    ModuleInfo(Twice, module_inputs_func=inputs(), ref=lambda m, x: x + x),
    ModuleInfo(Thrice, module_inputs_func=inputs(lambda m, p, x: 3 * x)),
    OptimizerInfo(
        Descent,
        optim_inputs_func=lambda device: [
            OptimizerInput(None, {"lr": 0.1}), OptimizerInput(None, {"lr": 0.1, "momentum": 0.5})
        ],
        ref=lambda p, g, state, lr, momentum=0: p - lr * g,
    ),
]
"""
TABLE = """\
Descent  FAIL
Thrice   FAIL
Twice    ok
asinh    ok
"""


def test_a_users_entries_of_each_kind_end_in_one_table(tmp_path):
    (tmp_path / "mine.py").write_text(ENTRIES)
    done = devtest(tmp_path, "check", "mine:ALL", "--dtype=float32", "-k", "samples or plain")
    assert done.returncode == 1 and TABLE in done.stdout
    text = done.events.text("TestOptimizersCPU.test_plain_Descent_cpu_float32")
    assert "Step 2, parameter 0" in text and "Sample 1: constructor(lr=0.1, momentum=0.5)" in text
    assert text.rstrip().endswith("test_plain_Descent_cpu_float32 --sample 1")


@pytest.mark.slow
def test_all_three_databases_run_by_default_and_only_chooses_among_them(tmp_path):
    options = ["--device=cpu", "--dtype=bfloat16", "-k", "samples or plain"]

    def rows(*words):
        done = devtest(tmp_path, "check", *words, *options)
        assert done.returncode == 0, done.stderr
        return re.findall(r"^(\S+) +ok$", done.stdout, re.MULTILINE)

    assert rows("--op=asinh,nn.ReLU,Adam") == ["Adam", "asinh", "nn.ReLU"]
    assert rows("--only=modules,optimizers", "--op=nn_ReLU,Adam") == ["Adam", "nn.ReLU"]
    assert rows("TestOptimizersCPU.test_plain_Rprop_cpu_bfloat16") == ["Rprop"]
    assert devtest(tmp_path, "check", "--only=optimizers", "--op=asinh").returncode == 2


@pytest.mark.slow
def test_failures_rerun_and_can_be_recorded_as_expectations(tmp_path):
    (tmp_path / "mine.py").write_text(ENTRIES)
    command = ["check", "mine:ALL", "--op=Thrice,Descent", "--dtype=float32", "--device=cpu"]
    done = devtest(tmp_path, *command, "--expectations=cpu.toml", "--update-expectations")
    text = done.events.text("TestModulesCPU.test_samples_Thrice_cpu_float32")
    again = devtest(tmp_path, *shlex.split(re.search("Rerun: devtest (.*)", text)[1]))
    assert list(again.events.outcomes.values()) == ["failed"]
    done = devtest(tmp_path, *command, "--expectations=cpu.toml")
    assert done.returncode == 0 and "Descent  known\nThrice   known" in done.stdout


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--only=module"], "Did you mean 'modules'?"),
        (["--only=modules", "TestOps.test_out"], "nor a test of TestModules"),
        (["--only=modules", "mine:ALL"], "devtest check mine:ALL TestModules"),
    ],
)
def test_a_bad_choice_is_a_bad_option(tmp_path, words, complaint):
    done = devtest(tmp_path, "check", *words)
    assert done.returncode == 2 and complaint in done.stderr


@pytest.mark.slow
def test_a_sample_of_the_databases_on_simulated_cuda(tmp_path):
    options = "--only=modules,optimizers --op=nn.BatchNorm2d,nn.GRU,AdamW --dtype=bfloat16"
    done = python_on_cuda(tmp_path, "-m", "devtest", "check", "--device=cuda", *options.split())
    assert done.returncode == 0 and len(re.findall(r" ok$", done.stdout, re.MULTILINE)) == 3


@pytest.mark.slow
def test_each_entry_of_a_sparse_momentum_may_round(tmp_path):
    done = devtest(tmp_path, "check", "TestOptimizers.test_sparse", "--op=SGD", "--seed=424243")
    assert done.returncode == 0, done.stderr
