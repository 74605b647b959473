import pytest
import torch
from harness import on_torch_2_13
from torch import nn

from devtest import assert_close, module_db

CONTAINERS = {
    *("Container", "DataParallel", "Sequential"),
    *("ModuleDict", "ModuleList", "ParameterDict", "ParameterList"),
}
ABSTRACT = {"Module", "RNNBase", "RNNCellBase"}


@on_torch_2_13
def test_every_public_module_has_one_entry():
    public = {k for k, v in vars(nn).items() if isinstance(v, type) and issubclass(v, nn.Module)}
    wanted = sorted(f"nn.{name}" for name in public - CONTAINERS - ABSTRACT)
    assert [info.name for info in module_db] == wanted


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "training"), [(torch.float32, False), (torch.float64, True)])
def test_every_input_gives_the_result_of_its_reference(dtype, training):
    compared = 0
    for info in (info for info in module_db if info.name != "nn.CrossMapLRN2d"):
        for given in info.module_inputs_func(info, "cpu", dtype, False, training):
            made, call = given.constructor_input, given.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            actual = module(*call.args, **call.kwargs)
            if given.reference_fn:
                expected = given.reference_fn(module, *call.args, **call.kwargs)
                assert_close(actual, expected, msg=f"{info.name}: {given.summary()}")
                compared += 1
    assert compared > 2 * len(module_db)
