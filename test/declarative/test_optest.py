"""``OpTest``: how a declaration becomes a call, and what its checks let through."""

import unittest

import numpy as np
import pytest
import torch
from harness import load, run

from devtest import OpTest, UsageError

X = np.array([[0.5, -1.25, 2.0], [3.5, 0.75, -2.5]], np.float32)
INDEX = np.array([[2], [0]])


def declare(op_type, inputs, outputs, attrs=None, **more):
    test = OpTest()
    vars(test).update(op_type=op_type, inputs=inputs, outputs=outputs, attrs=attrs, modes="eager")
    vars(test).update(more)
    return test


def pair(x):
    return {"twice": 2 * x, "halves": [x[0], x[1]]}


CALLS = {
    "by order": ("sub", {"X": X, "Y": X[0]}, {"Out": X - 2 * X[0]}, {"alpha": np.int64(2)}),
    "by name": (lambda a, b: a - b, {"B": X, "A": 3 * X}, {"Out": 2 * X}),
    "past dim": ("gather", {"X": X, "I": INDEX}, {"Out": X[[[0], [1]], INDEX]}, {"dim": 1}),
    "past a default": ("clamp", {"X": X, "Max": X * 0}, {"Out": np.minimum(X, 0)}),
    "functional": ("dropout", {"X": X}, {"Out": X}, {"training": False}),
    "torch's own": ("dropout", {"X": X}, {"Out": X}, {"p": 0.5, "train": False}),
    "dotted": ("torch.linalg.matmul", {"X": X, "Y": X.T}, {"Out": X @ X.T}),
    "registered": ("aten::neg", {"input": X[::-1]}, {"Out": -X[::-1]}),
    "overload": ("aten.sum.dim_IntList", {"X": X}, {"Out": X.sum(0)}, {"dim": np.array([0])}),
    "module": (torch.nn.ReLU(), {"X": X.astype(">f4")}, {"Out": np.maximum(X, 0)}),
    "named tuple": ("max", {"X": X}, {"Indices": X.argmax(1), "Values": X.max(1)}, {"dim": 1}),
    "tuple": ("max", {"X": X}, {"Out": X.max(1), "At": X.argmax(1)}, {"dim": 1}),
    "dict": (pair, {"X": X}, {"halves": list(X), "twice": 2 * X}),
    "list in": ("stack", {"X": [("x0", X[0]), ("x1", X[1])]}, {"Out": X}),
    "list out": ("unbind", {"X": X}, {"Out": list(X)}),
    "empty list": ("unbind", {"X": X[:0]}, {"Out": []}),
    "no input": ("ones", {}, {"Out": np.ones(2, np.int8)}, {"size": [2], "dtype": np.int8}),
    "dtype by name": ("sum", {"X": X}, {"Out": X.sum(dtype=float)}, {"dtype": "float64"}),
    "scalar": ("sum", {"X": X}, {"Out": X.sum()}),
    "in place": ("neg_", {"X": X}, {"Out": -X}),
    "bfloat16": ("exp", {"X": torch.tensor(X).bfloat16()}, {"Out": np.exp(X)}),
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_a_right_declaration_passes_and_is_left_alone(name):
    test = declare(*CALLS[name])
    test.check_output()
    test.check_output()


@pytest.mark.parametrize("name", ["dict", "list in", "no input", "in place"])
def test_it_is_captured(name):
    declare(*CALLS[name]).check_output(modes=["compile", "export"])


@pytest.mark.parametrize(
    "call, message",
    [
        (("neg", {"X": X}, {"Out": X}), "'Out' of neg on cpu in eager mode is wrong"),
        (("neg", {"X": X}, {"Out": -X.astype(float)}), "dtype"),
        (("neg", {"X": X[:0]}, {"Out": X[:0].T}), "shape"),
        (("neg", {"X": X}, {"Out": -X, "Mask": X}), "'Mask' .* is missing"),
        (("sort", {"X": X}, {"Out": np.sort(X)}), "number 2 .* is not declared"),
        (("sort", {"X": X}, {"values": np.sort(X)}), "'indices' .* is not declared"),
        ((pair, {"X": X}, {"twice": 2 * X}), "'halves' .* is not declared"),
        (("unbind", {"X": X}, {"Out": [X[0]]}), "declared as 1 tensors, but has 2"),
        (("neg", {"X": X}, {"Out": list(-X)}), "is not a list"),
        (("unbind", {"X": X}, {"Out": [("a", X[0]), ("b", X[0])]}), "'b' of unbind"),
        ((lambda x: None, {"X": X}, {"Out": X}), "is missing"),
    ],
)
def test_a_wrong_one_fails(call, message):
    with pytest.raises(AssertionError, match=message):
        declare(*call).check_output()


@pytest.mark.parametrize(
    "mode, is_on", [("compile", "is_dynamo_compiling"), ("export", "is_exporting")]
)
def test_a_fault_in_one_mode_is_found_and_named(mode, is_on):
    if mode == "export" and torch.__version__ < "2.12":
        pytest.skip("This torch says that it is exporting whenever it compiles.")
    is_on = getattr(torch.compiler, is_on)
    test = declare(lambda x: x + is_on(), {"X": X}, {"Out": X})
    del test.modes
    with pytest.raises(AssertionError, match=f"'Out' of <lambda> on cpu in {mode} mode"):
        test.check_output()


def test_a_call_that_cannot_be_captured_fails_with_the_remedy():
    test = declare(lambda x: x if x.sum() > 0 else -x, {"X": X}, {"Out": X})
    with pytest.raises(AssertionError, match=r"(?s)in compile mode raises.*out of `modes`"):
        test.check_output(modes="compile")


def test_options_of_check_output():
    test = declare("max", {"X": X}, {"Out": X.max(1) + 0.5, "At": X.argmax(1) + 1}, {"dim": 1})
    test.check_output(atol=1, no_check_set=["At"])
    with pytest.raises(AssertionError, match="'At'"):
        test.check_output(atol=1)


def test_dtype_casts_floating_arrays_and_reads_bits():
    def add(x, y):
        assert x.dtype is y.dtype is torch.bfloat16
        return x + y

    bits = (X.view(np.uint32) >> 16).astype(np.uint16)
    declare(add, {"x": X, "y": bits}, {"Out": 2.0 * X}, dtype=torch.bfloat16).check_output()
    with pytest.raises(unittest.SkipTest, match=r"int32 cannot hold 0\.5"):
        declare("neg", {"x": X}, {"Out": -X}, dtype=torch.int32).check_output()


def test_a_complex_dtype_narrows_complex_arrays():
    def neg(x):
        assert x.dtype is torch.complex64
        return -x

    z = X.astype(complex) * 1j
    declare(neg, {"x": z}, {"Out": -z}, dtype=torch.complex64).check_output()


@pytest.mark.parametrize("x, dtype", [(INDEX, torch.int8), (torch.tensor(X), torch.bfloat16)])
def test_a_dtype_in_which_nothing_would_run_is_an_error(x, dtype):
    with pytest.raises(UsageError, match="no input, attribute or output has it"):
        declare("neg", {"X": x}, {"Out": -x}, dtype=dtype).check_output()


def test_given_gradients_may_be_the_bits_of_bfloat16():
    plus, minus = ((x.view(np.uint32) >> 16).astype(np.uint16) for x in (X, -X))
    test = declare("neg", {"X": plus}, {"Out": minus}, dtype=torch.bfloat16)
    test.check_grad("X", "Out", user_defined_grads=[minus], user_defined_grad_outputs=[plus])
    with pytest.raises(AssertionError, match="gradient for 'X'"):
        test.check_grad("X", "Out", user_defined_grads=[plus], user_defined_grad_outputs=[plus])


def test_expected_errors():
    test = declare("mm", {"X": X, "Y": X}, {"Out": X})
    test.check_error(RuntimeError, "cannot be multiplied")
    with pytest.raises(RuntimeError, match="on cpu in eager mode"):
        test.check_output()
    with pytest.raises(AssertionError, match="does not match"):
        test.check_error(RuntimeError, "something else")
    with pytest.raises(AssertionError, match="not raised"):
        declare("neg", {"X": X}, {}).check_error(RuntimeError)


@pytest.mark.parametrize(
    "changes, check, message",
    [
        ({"op_type": None}, "check_output()", "In setUp, set it"),
        ({"op_type": "sofmax"}, "check_output()", "Did you mean 'softmax'"),
        ({"op_type": "sofmax"}, "check_error(Exception)", "Did you mean 'softmax'"),
        ({"outputs": {}}, "check_output()", "nothing would be checked"),
        ({"inputs": [X]}, "check_output()", "must be a dict"),
        ({}, "check_output(no_check_set=['Out', 'At'])", "nothing would be checked"),
        ({}, "check_output(modes=[])", "Choose one or more"),
        ({}, "check_grad(['x'], 'Out')", "not among the inputs: X"),
        ({}, "check_grad(['X'], 'out')", "not among the outputs"),
        ({}, "check_grad([], 'Out')", "at least one input"),
        ({}, "check_grad(['X'], 'At')", "No output .* is floating"),
        ({}, "check_grad(['X'], 'Out', {'X'})", "both to be checked"),
        ({}, "check_grad(['X'], 'Out', user_defined_grads=[])", "one array for each of X"),
        ({"inputs": {"X": INDEX}}, "check_grad(['X'], 'Out')", "not a floating tensor"),
        ({"inputs": {"X": X * np.nan}}, "check_grad(['X'], 'Out')", "No output .* is finite"),
    ],
)
def test_a_misuse_says_what_to_do(changes, check, message):
    test = declare(*CALLS["tuple"])
    vars(test).update(changes)
    with pytest.raises(UsageError, match=message):
        eval(f"test.{check}")


def with_backward(forward, backward):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, g):
            return backward(*ctx.saved_tensors, g)

    return lambda x: Op.apply(x)


def only_single(x):
    assert x.dtype is torch.float32
    return x.sin()


FORWARDS = {"any": torch.sin, "single": only_single, "inner": lambda x: x.float().sin().to(x.dtype)}
WRONG = {
    "scaled": lambda x, g: 1.02 * g * x.cos(),
    "ignores the cotangent": lambda x, g: x.cos(),
    "moves the cotangent": lambda x, g: g.flip(1) * x.cos(),
    "one element": lambda x, g: g * x.cos() * (x != 2),
    "not a number": lambda x, g: g * torch.nan,
    "only when narrow": lambda x, g: g * x.cos() * (1 + (x.dtype is torch.float32)),
}


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("backward", [None, *WRONG])
def test_check_grad_fails_just_the_wrong_backwards(forward, backward):
    op = with_backward(FORWARDS[forward], WRONG.get(backward, lambda x, g: g * x.cos()))
    test = declare(op, {"X": X}, {"Out": np.sin(X)})
    if backward is None:
        test.check_grad(["X"], "Out")
        return
    with pytest.raises(AssertionError, match="The gradient for 'X' of <lambda> on cpu"):
        test.check_grad(["X"], "Out")
    if backward == "scaled":
        test.check_grad(["X"], "Out", max_relative_error=0.05)


@pytest.mark.parametrize(
    "op",
    [
        torch.Tensor.detach,
        with_backward(lambda x: x.softmax(1), lambda x, g: 0 * g),
        with_backward(lambda x: x * 1e-7, lambda x, g: 0 * g),
    ],
)
def test_check_grad_sees_a_lost_gradient(op):
    with pytest.raises(AssertionError, match="gradient for 'X'"):
        declare(op, {"X": X}, {"Out": X}).check_grad("X", "Out")


@pytest.mark.parametrize(
    "name", ["past dim", "tuple", "list in", "list out", "in place", "bfloat16"]
)
def test_check_grad_takes_every_shape_of_call(name):
    test = declare(*CALLS[name])
    test.check_grad({"X"}, list(test.outputs))


@pytest.mark.parametrize(
    "op, x",
    [
        (torch.exp, X[:0]),
        (torch.exp, X * (1 + 1j)),
        (torch.nn.functional.dropout, X),
        (lambda x: x.masked_fill(x < -2, -torch.inf).log_softmax(1), X),
        (lambda x: x.softmax(1).sum(1), X),
    ],
)
def test_check_grad_passes_unusual_but_correct_operators(op, x):
    declare(op, {"X": x}, {"Out": x}).check_grad("X", "Out")


def test_no_grad_set_decides_what_requires_grad():
    seen = set()

    def mul(x, y):
        seen.add(y.requires_grad)
        return x * y

    test = declare(mul, {"X": X, "Y": X}, {"Out": X * X})
    test.check_grad(["X"], "Out", no_grad_set={"Y"})
    assert seen == {False}
    test.check_grad(["X"], "Out")
    assert seen == {False, True}


def test_user_defined_grads_replace_finite_differences():
    test = declare(with_backward(torch.round, lambda x, g: g), {"X": X}, {"Out": X.round()})
    test.check_grad(["X"], "Out", user_defined_grads=[np.full(X.shape, 1 / 6)])
    test.check_grad(["X"], "Out", user_defined_grads=[X], user_defined_grad_outputs=[X])
    with pytest.raises(AssertionError, match="gradient of the mean"):
        test.check_grad(["X"], "Out", user_defined_grads=[np.ones_like(X)])


FAMILY = """
    class A(devtest.OpTest):
        op_type = lambda x: -x

        def setUp(self):
            x = torch.ones(2, dtype=self.dtype)
            self.inputs, self.outputs = {"x": x}, {"out": x * self.value()}

        def value(self):
            return -1.0

        def test_it(self):
            self.check_output(modes="eager")
"""


def test_subclasses_inherit_override_and_remove_tests():
    more = """
    class Wrong(A):
        def value(self):
            return 1.0

    class Extends(Wrong):
        @devtest.dtypes(torch.half)
        def test_it(self, device, dtype):
            assert (self.device, self.dtype) == (device, dtype)
            self.assertRaises(AssertionError, super().test_it)

    class Removes(A):
        test_it = None

    class Elsewhere(A):
        except_for = "cpu"

    @devtest.skipCPU
    class Skipped(A): ...

    @devtest.instantiate_parametrized_tests
    @devtest.parametrize("n", [1])
    class Multiplied(devtest.OpTest):
        def test_it(self, n): ...

    class Instantiated(A): ...
    devtest.instantiate_device_type_tests(Instantiated, globals())

    class Later(devtest.OpTest): ...
    Later.test_added = lambda self: None
    """
    assert run(FAMILY + more).kinds == {
        "A.test_it_cpu": "pass",
        "Wrong.test_it_cpu": "fail",
        "Extends.test_it_cpu_float16": "pass",
        "Skipped.test_it_cpu": "skip",
        "Multiplied.test_it_n_1_cpu": "pass",
        "InstantiatedCPU.test_it_cpu": "pass",
        "Later.test_added_cpu": "pass",
    }


def test_unittest_loads_a_test_by_its_source_name():
    module = load(FAMILY + "\n    class B(A):\n        value = lambda self: 1.0")
    result = unittest.TestResult()
    unittest.TestLoader().loadTestsFromNames(["A.test_it", "B.test_it"], module).run(result)
    assert (result.testsRun, len(result.failures), len(result.errors)) == (2, 1, 0)


def test_dtypes_multiply_tests_that_take_no_dtype():
    more = """
    @devtest.dtypes(torch.half, torch.int8)
    class B(A):
        value = lambda self: 1 if self.dtype is torch.int8 else -1

        @unittest.expectedFailure
        @devtest.dtypes(torch.double)
        def test_own(self, **given):
            assert given.get("dtype") is not self.dtype
    """
    kinds = run(FAMILY + more).kinds
    assert kinds.pop("B.test_own_cpu_float64") == "xfail"
    assert kinds == {
        "A.test_it_cpu": "pass",
        "B.test_it_cpu_float16": "pass",
        "B.test_it_cpu_int8": "fail",
    }


def test_a_patch_on_a_class_reaches_its_subclasses():
    outcomes = run("""
        import os
        from unittest import mock
        @mock.patch.dict(os.environ, PATCHED="1")
        class A(devtest.OpTest):
            def test(self): self.assertIn("PATCHED", os.environ)
        class B(A): pass
        class C(A):
            def test(self): self.assertNotIn("PATCHED", os.environ)
    """)
    assert outcomes.kinds == dict.fromkeys(["A.test_cpu", "B.test_cpu", "C.test_cpu"], "pass")
