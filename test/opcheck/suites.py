"""A small operator, and ways to run some of OpSuite's checks on it."""

import torch
from harness import run

import devtest
from devtest import OpInfo, SampleInput, make_tensor

CHECKS = [name.removeprefix("test_") for name in vars(devtest.OpSuite) if name.startswith("test_")]
FLOATS = [torch.float32]


def cube(x, scale=2, out=None):
    return torch.mul(x * x * x, scale, out=out)


def samples(op, device, dtype, requires_grad, **kwargs):
    for shape in [(3, 4), (5,)]:
        x = make_tensor(shape, device, dtype, low=0.5, high=2, requires_grad=requires_grad)
        yield SampleInput(x, scale=2)


def samples_of(*tensors):
    def generate(op, device, dtype, requires_grad, **kwargs):
        return [SampleInput(x.to(dtype, copy=True).requires_grad_(requires_grad)) for x in tensors]

    return generate


def cube_info(op=cube, **fields):
    usual = {
        "dtypes": FLOATS,
        "sample_inputs_func": samples,
        "ref": lambda x, scale=2: x**3 * scale,
    }
    return OpInfo("cube", op=op, **usual | fields)


def outcomes(checks, *op_list, **attributes):
    """Run some of the checks, and remove the others."""
    members = {f"test_{name}": None for name in CHECKS if name not in checks}
    suite = type("TestIt", (devtest.OpSuite,), {"op_list": op_list, **members, **attributes})
    return run("devtest.instantiate_device_type_tests(suites.pop(), globals())", suites=[suite])


def outcome(check, op, **attributes):
    done = outcomes([check], op, **attributes)
    [(name, kind)] = done.kinds.items()
    return kind, done.texts[name]


def wrong_if(condition):
    return lambda x, scale=2: cube(x, scale) + float(condition(x, scale))
