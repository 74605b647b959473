"""The bugs in ``zoo.library`` are real and its right kernels are right, shown without check_op."""

import copy
import importlib

import pytest
import torch

import devtest

if not torch.cuda.is_available():
    pytest.skip("needs CUDA, real or simulated", allow_module_level=True)

common = importlib.import_module("zoo.library.common")
CASES = [
    case
    for package in ("triton_kernels", "torch_kernels")
    for case in importlib.import_module(f"zoo.library.{package}").CASES
]
pytestmark = [pytest.mark.zoo, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def each(is_bug):
    cases = [case for case in CASES if case.is_bug == is_bug]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def first_sample(case):
    sample = case.samples(case.options["device"], torch.float32)[0]
    return [a.detach() if torch.is_tensor(a) else a for a in sample]


def spread(tensor):
    """The same values with reversed strides, gaps and a storage offset."""
    room = tensor.new_zeros((*reversed(tensor.shape), 2))[..., 1]
    return room.permute(tuple(reversed(range(tensor.dim())))).copy_(tensor)


def compare(case, args, make_grad=None):
    op, reference = case.op, case.options["torch_ref"]
    if isinstance(op, torch.nn.Module):
        op, reference = (copy.deepcopy(m).to(args[0].dtype) for m in (op, reference))
    wrt = []
    if case.options.get("derivatives") != 0:
        sample = case.samples("cpu", torch.float32)[0]
        floats = [i for i, a in enumerate(sample) if is_float(a)]
        wrt = [i for i in floats if sample[i].requires_grad] or floats
    common.assert_agrees(op, reference, args, wrt, make_grad)


def compare_if_accepted(case, args):
    """Skip inputs that ``valid`` or the reference rejects, and allow a kernel's own refusal."""
    on_cpu = [a.cpu().clone() if torch.is_tensor(a) else a for a in args]
    valid = case.options.get("valid")
    if valid and not valid(*on_cpu):
        return
    try:
        case.options["torch_ref"](*on_cpu)
    except (RuntimeError, IndexError, ZeroDivisionError):
        return
    try:
        compare(case, args)
    except ValueError as error:
        frame = error.__traceback__
        while frame.tb_next:
            frame = frame.tb_next
        if valid or frame.tb_frame.f_code is not common.require.__code__:
            raise


@each(is_bug=True)
def test_witness(case):
    case.witness(case.twin)
    with pytest.raises((AssertionError, devtest.SanitizerError)):
        case.witness(case.op)


@each(is_bug=False)
def test_passes_the_witnesses_of_its_family(case):
    for other in CASES:
        if other.is_bug and other.samples is case.samples:
            other.witness(case.op)


@each(is_bug=False)
def test_samples(case):
    for dtype in case.options["dtypes"]:
        for args in case.samples(case.options["device"], dtype):
            assert case.options.get("valid", lambda *_: True)(*args)
            compare(case, args)


@each(is_bug=False)
def test_strides(case):
    args = [spread(a) if torch.is_tensor(a) else a for a in first_sample(case)]
    compare(case, args, lambda out: spread(common.Draw(out.device).normal(*out.shape)))
    compare(case, first_sample(case), lambda out: out.new_ones(()).expand(out.shape))


@each(is_bug=False)
def test_sizes(case):
    """Resize together all the dimensions that have one size."""
    sizes = {n for a in first_sample(case) if torch.is_tensor(a) for n in a.shape}
    for old in sizes:
        for new in (0, 1, 261 if old == max(sizes) else old + 1):
            args = first_sample(case)
            for i, a in enumerate(args):
                for dim, size in enumerate(a.shape if torch.is_tensor(a) else ()):
                    if size == old:
                        args[i] = args[i].index_select(dim, torch.arange(new).to(a.device) % old)
            compare_if_accepted(case, args)


@each(is_bug=False)
def test_values_and_mixed_dtypes(case):
    for i, original in enumerate(first_sample(case)):
        if not is_float(original):
            continue
        variants = [original * 1e-20, original * 30, original.bfloat16()]
        for value in (float("nan"), common.INF, -common.INF):
            variants.append(original.clone())
            variants[-1].view(-1)[-1] = value
        for variant in variants:
            args = first_sample(case)
            args[i] = variant
            compare_if_accepted(case, args)


@each(is_bug=False)
def test_scalars(case):
    choices = {bool: [True], int: [-1, 0, 1, 13], float: [-1.5, 0.0, 1.0], str: ["sum", "none"]}
    for i, original in enumerate(first_sample(case)):
        for value in choices.get(type(original), ()):
            args = first_sample(case)
            args[i] = value
            compare_if_accepted(case, args)
