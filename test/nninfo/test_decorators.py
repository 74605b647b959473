"""``@modules`` and ``@optims``, compared with torch's where that has the same names."""

import pytest
import torch
from harness import load, on_torch_2_13, run

import devtest

IMPORTS = """
from devtest import (
    DecorateInfo, FunctionInput, ModuleInfo, ModuleInput, TrainEvalMode, module_db, modules,
    optim_db, optims,
)
"""
TORCH_IMPORTS = """
from torch.testing._internal.common_modules import TrainEvalMode, module_db, modules
from torch.testing._internal.common_optimizers import optim_db, optims
from torch.testing._internal import common_device_type as devtest
"""
TEMPLATES = """
class T(TestCase):
    @modules(module_db)
    def test_all(self, device, dtype, module_info, training): ...

    @modules(module_db, [torch.double], TrainEvalMode.eval_only)
    def test_eval(self, device, dtype, module_info, training): ...

    @modules([m for m in module_db if m.module_error_inputs_func])
    def test_errors(self, device, dtype, module_info, training): ...

    @modules([m for m in module_db if m.supports_gradgrad], allowed_dtypes=[torch.double])
    def test_gradgrad(self, device, dtype, module_info, training): ...

    @optims(optim_db)
    def test_step(self, device, dtype, optim_info): ...

    @optims([o for o in optim_db if "fused" in o.supported_impls], [torch.half, torch.double])
    def test_fused(self, device, dtype, optim_info): ...

devtest.instantiate_device_type_tests(T, globals(), only_for="cpu")
"""
INSTANTIATE = "\ndevtest.instantiate_device_type_tests(T, globals(), only_for='cpu')"


@pytest.mark.slow
@on_torch_2_13
def test_every_name_that_torch_generates_is_generated():
    ours, theirs = (set(dir(load(x + TEMPLATES).TCPU)) for x in (IMPORTS, TORCH_IMPORTS))
    names = {name for name in theirs if name.startswith("test_") and "_cpu" in name}
    assert len(names) > 500 and sorted(names - ours) == []


@pytest.mark.slow
@on_torch_2_13
def test_the_optimizers_have_the_flags_and_forms_of_torchs():
    from torch.testing._internal import common_optimizers as theirs

    def flags(info):
        return {
            k: v for k, v in vars(info).items() if k.startswith(("supp", "has_", "only", "not"))
        }

    assert [flags(x) for x in devtest.optim_db] == [flags(x) for x in theirs.optim_db]
    for info in devtest.optim_db:
        actual, expected = (
            [x.kwargs for x in each._get_optim_inputs_including_global_cliquey_kwargs(*arguments)]
            for each in (devtest, theirs)
            for arguments in [("cpu", torch.float32, info, ["differentiable"])]
        )
        assert actual == expected


def test_each_test_gets_its_arguments_and_the_rules_of_its_entry():
    source = """
class Scale(torch.nn.Module): ...
rule = DecorateInfo(unittest.expectedFailure, "T", "test_it", active_if=lambda k: not k["training"])
info = ModuleInfo(
    Scale, module_inputs_func=list, dtypes=[torch.half], train_and_eval_differ=True, skips=[rule]
)

class T(TestCase):
    @modules([info])
    def test_it(self, device, dtype, module_info, training):
        self.assertTrue(training and module_info is info and dtype is torch.half)

    @modules([m for m in module_db if m.name == "nn.BatchNorm1d"], [torch.float], TrainEvalMode(2))
    def test_eval(self, device, dtype, module_info, training):
        self.assertFalse(training)

    @optims(optim_db[:1])
    def test_step(self, device, dtype, optim_info):
        self.assertIs(optim_info.optim_cls, torch.optim.Adadelta)

    @modules([info], allowed_dtypes=[torch.double])
    def test_none(self, device, dtype, module_info, training): ...
"""
    assert run(IMPORTS + source + INSTANTIATE).kinds == {
        "TCPU.test_it_Scale_train_mode_cpu_float16": "pass",
        "TCPU.test_it_Scale_eval_mode_cpu_float16": "xfail",
        "TCPU.test_eval_nn_BatchNorm1d_cpu_float32": "pass",
        "TCPU.test_step_Adadelta_cpu_float32": "pass",
        "TCPU.test_none_cpu": "skip",
    }


@pytest.mark.parametrize(
    ("decorator", "complaint"),
    [
        ("modules([])", "the list is empty"),
        ("modules(optim_db)", "other than ModuleInfos"),
        ("modules(module_db, train_eval_mode=True)", "Pass a TrainEvalMode"),
        ("optims(module_db)", "other than OptimizerInfos"),
        ("optims(optim_db, dtypes=['float32'])", "not a dtype"),
        ("optims", "without arguments"),
    ],
)
def test_a_misused_decorator_is_an_error_of_its_test(decorator, complaint):
    source = f"class T(TestCase):\n    @{decorator}\n    def test_it(self, device): ..."
    outcomes = run(IMPORTS + source + INSTANTIATE)
    assert outcomes.kinds == {"TCPU.test_it_cpu": "error"}
    assert complaint in outcomes.texts["TCPU.test_it_cpu"]


def test_a_reference_gets_the_parameters_and_copies_of_the_arguments():
    module, x = torch.nn.Linear(1, 1), torch.ones(1)
    given = devtest.ModuleInput(devtest.FunctionInput(), None, "", lambda m, p, x: (p, x.zero_()))
    parameters, _ = given.reference_fn(module, x)
    assert parameters[1] is module.bias and x.item() == 1


def test_a_tensor_tracker_compares_in_order_and_removes_the_difference():
    tracker, case = devtest.TensorTracker({"atol": 0.5, "rtol": 0}), devtest.TestCase()
    tracker.add(torch.tensor(1.0))
    tracker.add(torch.tensor(2.0))
    tracker.pop_check_set(x := torch.tensor(1.25, requires_grad=True), case)
    assert x.item() == 1 and not tracker.all_popped()
    with pytest.raises(AssertionError, match="not close"):
        tracker.pop_check_set(x, case)
    with pytest.raises(AssertionError, match="no tensors"):
        tracker.pop_check_set(x, case)
