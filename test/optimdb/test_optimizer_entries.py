from harness import on_torch_2_13
from torch import optim

from devtest import optim_db


@on_torch_2_13
def test_every_public_optimizer_has_one_entry():
    classes = [value for value in vars(optim).values() if isinstance(value, type)]
    public = {each.__name__ for each in classes if issubclass(each, optim.Optimizer)}
    assert sorted(info.name for info in optim_db) == sorted(public - {"Optimizer"})


def test_a_test_may_change_its_inputs():
    for info in optim_db:
        for given in info.optim_inputs_func("cpu"):
            given.kwargs["changed"] = True
        assert not any("changed" in given.kwargs for given in info.optim_inputs_func("cpu"))
