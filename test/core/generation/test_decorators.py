"""Each decorator's outcome, and the misuses that must not pass."""

import sys

import pytest
from harness import run

import devtest

DEVICES = ["CPU", "CUDA", "MPS", "XPU", "XLA", "HPU", "Meta", "Lazy", "PRIVATEUSE1"]
INSTANTIATE = "instantiate_device_type_tests(T, globals())"
PARAMETRIZE = "instantiate_parametrized_tests(T)"
BARE_WRAPPER = "(lambda fn: lambda self, *args, **kwargs: fn(self, *args, **kwargs))"


def outcome(
    decorator,
    body="pass",
    head="def test(self, device)",
    end=INSTANTIATE,
    on_class=False,
    base="TestCase",
):
    """Run one decorated test beside an undecorated one, and return its outcome and text."""
    lines = [f"@{line}" for line in decorator.split(";") if line]
    source = "\n".join(
        [
            "from devtest import *",
            *(lines if on_class else []),
            f"class T({base}):",
            *(f"    {line}" for line in ([] if on_class else lines)),
            f"    {head}: {body}",
            "" if on_class else "    def test_other(self): pass",
            end,
        ]
    )
    outcomes = run(source)
    found = {name: kind for name, kind in outcomes.kinds.items() if "test_other" not in name}
    assert on_class or [outcomes.kinds[name] for name in outcomes.kinds.keys() - found] == ["pass"]
    ((name, kind),) = found.items()
    return kind, outcomes.texts[name]


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("name", DEVICES)
def test_the_decorators_of_each_device(name, on_class):
    def kind(decorator, body="pass", **more):
        return outcome(decorator, body, on_class=on_class, **more)[0]

    here = name == "CPU"
    assert kind(f"only{name}") == ("pass" if here else "skip")
    assert kind(f"skip{name}") == kind(f"skip{name}If(1, 'why')") == ("skip" if here else "pass")
    assert kind(f"skip{name}If(False, 'why')") == "pass"
    assert kind(f"expectedFailure{name}", "1 / 0") == ("xfail" if here else "error")
    assert kind(f"expectedFailure{name}") == ("xpass" if here else "pass")
    assert kind(f"expectedFailure{name}", "self.skipTest('')") == "skip"
    body = f"assert (dtype is torch.half) == {here}"
    decorators = f"dtypesIf{name}(torch.half);dtypes(torch.int8)"
    assert kind(decorators, body, head="def test(self, dtype)") == "pass"


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    ("decorator", "kind"),
    [
        ("onlyOnCPUAndCUDA", "pass"),
        ("onlyNativeDeviceTypes", "pass"),
        ("onlyAccelerator", "skip"),
        ("onlyOn(['CUDA ', 'xpu'])", "skip"),
        ("skipIf(True, 'why')", "skip"),
        ("skipCPUIf('longMessage', 'an attribute')", "skip"),
        ("skipCPUIf('precision', 'an attribute')", "pass"),
        ("skipCUDAIf(lambda: 1 / 0, 'not asked')", "pass"),
        ("skipIfMPS", "pass"),
        ("slowTest", "skip"),
        ("slowTestIf(False)", "pass"),
        ("serialTest", "pass"),
        ("serialTest()", "pass"),
        ("deviceCountAtLeast(1)", "pass"),
        ("deviceCountAtLeast(2)", "skip"),
        ("largeTensorTest('1 mb')", "pass"),
        ("largeTensorTest('9999TB')", "skip"),
        ("largeTensorTest(lambda self, device: 2**70)", "skip"),
        ("largeTensorTest(1, 'xla')", "skip"),
        ("decorateIf(onlyCUDA, lambda p: p['device'] == 'cpu')", "skip"),
        ("dtypes()", "skip"),
        ("unittest.skip('why');dtypes(1)", "skip"),
    ],
)
def test_conditions(decorator, kind, on_class):
    assert outcome(decorator, on_class=on_class)[0] == kind


def test_slow_tests_can_be_switched_on(monkeypatch):
    monkeypatch.setenv("PYTORCH_TEST_WITH_SLOW", "1")
    assert outcome("slowTest", "self.fail()")[0] == "fail"


def test_a_decorator_for_one_variant_does_not_reach_the_others():
    outcomes = run("""
        from devtest import *
        @instantiate_parametrized_tests
        class T(unittest.TestCase):
            @parametrize("x", [subtest(0, decorators=[unittest.expectedFailure]), 1, 2, 3])
            @decorateIf(unittest.skip("two"), lambda p: p["x"] == 2)
            def test(self, x): 1 / x
    """)
    assert list(outcomes.kinds.values()) == ["xfail", "pass", "skip", "pass"]


def test_a_mark_on_a_helper_or_on_a_class_with_its_own_device():
    outcomes = run("""
        class A(TestCase):
            @devtest.onlyCUDA
            def helper(self): pass
            def test(self, device): self.helper()
        devtest.instantiate_device_type_tests(A, globals())
        class B(TestCase):
            device = "cpu"
            @devtest.expectedFailureCPU
            def test(self): self.fail()
    """)
    assert outcomes.kinds == {"ACPU.test_cpu": "skip", "B.test": "xfail"}


def test_a_mark_returns_what_it_was_given():
    def test(self): ...

    assert devtest.serialTest(devtest.dtypes()(devtest.parametrize("x", [1])(test))) is test
    # A skip is also a wrapper, so that it holds for a call through super().
    assert devtest.onlyCPU(test).__wrapped__ is test


MISUSES = {
    "no dtype argument": (
        {"decorator": "dtypes(torch.half)"},
        "Write `def test(self, device, dtype)`",
    ),
    "no dtypes": ({"decorator": "", "head": "def test(self, dtype)"}, "Add @dtypes"),
    "not a dtype": ({"decorator": "dtypes('half')"}, "'half' is not a dtype"),
    "dtypes twice": ({"decorator": "dtypes(torch.half);dtypes(torch.int8)"}, "two lists"),
    "no general dtypes": ({"decorator": "dtypesIfCUDA(torch.half)"}, "no dtypes for cpu"),
    "dtypes without a device": (
        {"decorator": "dtypes(torch.half)", "end": PARAMETRIZE},
        "instantiate_device_type_tests",
    ),
    "no values": ({"decorator": "parametrize('x', [])"}, "no values for `x`"),
    "too few values": ({"decorator": "parametrize('x,y', [1])"}, "one value for each of x, y"),
    "one name twice": (
        {"decorator": "parametrize('x', [1]);parametrize('x', [2])"},
        "two decorators",
    ),
    "one value twice": ({"decorator": "parametrize('x', [1, 1])"}, "test_x_1_cpu twice"),
    "unknown device": ({"decorator": "onlyOn('cdua')"}, "Did you mean 'cuda'?"),
    "bad size": ({"decorator": "largeTensorTest('4 gigs')"}, "not a size"),
    "bad predicate": ({"decorator": "decorateIf(onlyCPU, lambda p: p['y'])"}, "KeyError('y')"),
    "no self": ({"decorator": "", "head": "def test()"}, "cannot take its arguments"),
    "generator": ({"decorator": "", "body": "yield"}, "is a generator"),
    "async": ({"decorator": "", "head": "async def test(self)"}, "is async"),
    "plain async": ({"decorator": "", "head": "async def test(self)", "end": ""}, "is async"),
    "unittest's generator": (
        {
            "decorator": "parametrize('x', [1])",
            "head": "def test(self, x)",
            "body": "yield",
            "end": PARAMETRIZE,
            "base": "unittest.TestCase",
        },
        "is a generator",
    ),
    "someone's bare factory": (
        {"decorator": "(lambda reason: lambda fn: fn)", "end": ""},
        "parentheses",
    ),
    "never instantiated": ({"decorator": "", "end": ""}, "instantiate_device_type_tests"),
    "never parametrized": (
        {"decorator": "parametrize('x', [1])", "head": "def test(self, x)", "end": ""},
        "instantiate_parametrized_tests",
    ),
    "dtypes under a bare wrapper": (
        {
            "decorator": f"{BARE_WRAPPER};dtypes(torch.half)",
            "head": "def test(self, device='cpu', dtype=torch.float32)",
        },
        "Use functools.wraps",
    ),
    "a context manager": (
        {"decorator": "__import__('contextlib').contextmanager", "body": "yield"},
        "returned a context manager",
    ),
    "no device": ({"decorator": "onlyCPU", "head": "def test(self)", "end": ""}, "has no device"),
} | {
    f"bare {name}": ({"decorator": name}, f"Write `@{name}(...)`")
    for name in (
        "dtypes",
        "dtypesIfCUDA",
        "parametrize",
        "ops",
        "skipCPUIf",
        "precisionOverride",
        "deviceCountAtLeast",
        "largeTensorTest",
        "slowTestIf",
        "decorateIf",
        "onlyOn",
    )
}


@pytest.mark.parametrize("expected_to_fail", [False, True])
@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_is_an_error_of_that_test_alone(name, expected_to_fail):
    arguments, advice = MISUSES[name]
    decorator = "unittest.expectedFailure;" * expected_to_fail + arguments["decorator"]
    kind, text = outcome(**arguments | {"decorator": decorator})
    assert kind == "error"
    assert "UsageError" in text and advice in text


@pytest.mark.filterwarnings("ignore::devtest.UsageWarning")
@pytest.mark.parametrize(
    ("base", "body", "kind", "text"),
    [
        ("TestCase", "self.assertIn((x, y), [(1, 3), (2, 3), (1, 4), (2, 4)])", "pass", ""),
        ("TestCase", "self.assertNotEqual((x, y), (2, 4))", "fail", ""),
        ("TestCase", "return x == 1", "fail", "returned False"),
        ("unittest.TestCase", "pass", "error", "never instantiated"),
    ],
)
def test_a_parametrized_test_never_runs_on_its_defaults_alone(base, body, kind, text):
    decorators = "parametrize('x', [1, 2]);parametrize('y', [3, 4])"
    found = outcome(decorators, body, head="def test(self, x=0, y=0)", end="", base=base)
    assert found[0] == kind and text in found[1]


def test_a_type_error_from_the_body_is_not_taken_for_a_misuse():
    kind, text = outcome("", "self.test()")
    assert kind == "error" and "UsageError" not in text


@pytest.mark.parametrize("base", ["unittest.TestCase", "TestCase"])
@pytest.mark.parametrize(
    ("decorator", "advice"),
    [
        (f"{BARE_WRAPPER};parametrize('x', [0])", "Use functools.wraps"),
        ("onlyCUDA", "has no device"),
        (f"{BARE_WRAPPER};onlyCUDA", "has no device"),
    ],
)
def test_a_mark_in_a_class_that_is_never_instantiated(base, decorator, advice):
    kind, text = outcome(decorator, head="def test(self, x=1)", end="", base=base)
    assert kind == "error" and advice in text


@pytest.mark.parametrize(
    ("decorator", "body", "kind"),
    [
        ("onlyCUDA", "1 / 0", "skip"),
        ("onlyCPU", "1 / 0", "error"),
        ("expectedFailureCPU", "1 / 0", "xfail"),
        ("expectedFailureCPU", "pass", "xpass"),
        ("precisionOverride({torch.float32: 1})", "self.assertEqual(torch.ones(1), [1.5])", "pass"),
    ],
)
def test_a_mark_under_a_wrapper_without_wraps_still_holds(decorator, body, kind):
    assert outcome(f"{BARE_WRAPPER};{decorator}", body, "def test(self)")[0] == kind


def test_a_skip_holds_wherever_its_function_is_called():
    outcomes = run("""
        @devtest.onlyCUDA
        def check(device): raise AssertionError
        class Base:
            @devtest.onlyCUDA
            def test_super(self, device): self.fail()
            @devtest.skipCUDA
            def test_other_device(self, device): self.fail()
        class T(Base, TestCase):
            def test_super(self, device): super().test_super(device)
            def test_other_device(self, device): super().test_other_device(device)
            def test_function(self, device): check(device)
        devtest.instantiate_device_type_tests(T, globals())
        class Plain(unittest.TestCase):
            device = "cpu"
            @devtest.onlyCUDA
            def test(self): self.fail()
    """)
    assert outcomes.kinds == {
        **dict.fromkeys(["TCPU.test_super_cpu", "TCPU.test_function_cpu", "Plain.test"], "skip"),
        "TCPU.test_other_device_cpu": "fail",
    }


def test_a_wrapped_template_may_have_annotations_that_cannot_be_evaluated():
    annotation = "Missing" if sys.version_info >= (3, 14) else "'Missing'"
    head = f"def test(self, device: {annotation}, dtype: {annotation})"
    patch = "__import__('unittest.mock').mock.patch.dict({})"
    assert outcome(f"dtypes(torch.half);{patch};tf32_off();skipCUDA", head=head)[0] == "pass"


def test_a_wrapping_decorator_works_on_a_plain_unittest_class():
    plain = {"head": "def test(self)", "end": "", "on_class": True, "base": "unittest.TestCase"}
    assert outcome("largeTensorTest('9999TB')", **plain)[0] == "skip"
