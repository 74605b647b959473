"""Generated classes: inheritance, fixtures, and what downstream projects override."""

import inspect
import pickle

import pytest
from harness import load, python, run, write

import devtest


def test_inherited_and_mixed_in_templates_are_instantiated():
    outcomes = run("""
        class Mixin:
            def test_mixed(self, device): pass
        class A(TestCase):
            def test_a(self, device): self.fail()
            def test_bare(self): pass
        class B(Mixin, A):
            def test_b(self, device):
                with self.assertRaises(AssertionError):
                    super().test_a(device)
        before = dict(vars(A))
        template = A
        devtest.instantiate_device_type_tests(A, globals())
        devtest.instantiate_device_type_tests(B, globals())
        assert dict(vars(template)) == before
        del template
    """)
    assert outcomes.kinds == {
        "ACPU.test_a_cpu": "fail",
        "ACPU.test_bare_cpu": "pass",
        "BCPU.test_a_cpu": "fail",
        "BCPU.test_b_cpu": "pass",
        "BCPU.test_bare_cpu": "pass",
        "BCPU.test_mixed_cpu": "pass",
    }


def test_inherited_parametrized_templates():
    outcomes = run("""
        class Mixin:
            @devtest.parametrize("x", [1])
            def test(self, x): pass
        @devtest.instantiate_parametrized_tests
        class A(Mixin, unittest.TestCase): pass
        @devtest.instantiate_parametrized_tests
        class B(Mixin, TestCase): pass
        @devtest.instantiate_parametrized_tests
        class C(B): pass
    """)
    assert outcomes.kinds == dict.fromkeys(["A.test_x_1", "B.test_x_1", "C.test_x_1"], "pass")


@pytest.mark.parametrize("base", ["TestCase", "unittest.TestCase", "object"])
def test_overrides_and_a_metaclass_keep_working(base):
    calls = []
    outcomes = run(
        f"""
        class Meta(type):
            def __init__(cls, name, bases, members):
                calls.append(name)
        class T({base}, metaclass=Meta):
            test_data = [1.0]
            def setUp(self): calls.append("setUp")
            def run(self, result=None):
                calls.append("run")
                return super().run(result)
            def assertEqual(self, x, y, **options):
                calls.append("assertEqual")
                super().assertEqual(x, y, **options)
            def test(self, device):
                assert isinstance(type(self), Meta)
                self.assertEqual(torch.ones(1), self.test_data)
                self.assertNotEqual(1, 2)
        devtest.instantiate_device_type_tests(T, globals())
        """,
        calls=calls,
    )
    assert outcomes.kinds == {"TCPU.test_cpu": "pass"}
    assert calls == ["T", "TCPU", "run", "setUp", "assertEqual", "assertEqual"]


def test_a_generated_class_can_be_pickled_patched_and_subclassed():
    source = """
        class T(TestCase):
            def test_a(self, device): "Its first line."
            def test_b(self, device): self.fail()
        devtest.instantiate_device_type_tests(T, globals())
        TCPU.test_b_cpu = devtest.expectedFailureCPU(TCPU.test_b_cpu)
        @devtest.onlyCUDA
        class Sub(TCPU):
            def test_a(self): pass
    """
    generated = load(source).TCPU
    assert pickle.loads(pickle.dumps(generated)) is generated
    assert generated("test_a_cpu").shortDescription() == "Its first line."
    assert run(source).kinds == {
        "Sub.test_a": "skip",
        "Sub.test_a_cpu": "skip",
        "Sub.test_b_cpu": "skip",
        "TCPU.test_a_cpu": "pass",
        "TCPU.test_b_cpu": "xfail",
    }


def test_each_device_type_runs_its_own_class_set_up(tmp_path):
    source = """
        class Toy(devtest.DeviceType):
            def __init__(self, name): self.name = name
            def devices(self): return [f"{self.name}:1", f"{self.name}:0"]
            def set_up(self): print("set up", self.name)
            def seed(self, seed): self.seeded = seed
        toys = {name: Toy(name) for name in ("red", "blue")}
        for toy in toys.values():
            devtest.register_device_type(toy)
        class T(TestCase):
            @classmethod
            def setUpClass(cls): print("class", cls.get_primary_device())
            @devtest.deviceCountAtLeast(2)
            def test(self, devices): print(*devices, toys[self.device_type].seeded)
        devtest.instantiate_device_type_tests(T, globals(), except_for="cpu")
    """
    done = python(tmp_path, write(tmp_path, source))
    assert done.stdout.splitlines() == [
        line.format(name)
        for name in ("blue", "red")
        for line in ("set up {0}", "class {0}:1", "{0}:1 {0}:0 1234")
    ]


def test_pytest_collects_the_variants_alone(tmp_path):
    source = """
        class TestIt(TestCase):
            @devtest.dtypes(torch.half, torch.int8)
            @devtest.decorateIf(unittest.expectedFailure, lambda p: p["dtype"] is torch.int8)
            def test_a(self, device, dtype): self.assertTrue(dtype.is_floating_point)
            @devtest.onlyCUDA
            def test_b(self, device): pass
            def test_c(self, device): self.assertEqual(1, 2)
        devtest.instantiate_device_type_tests(TestIt, globals())
    """
    done = python(tmp_path, "-m", "pytest", write(tmp_path, source))
    assert "1 failed, 1 passed, 1 skipped, 1 xfailed" in done.stdout
    assert "Rerun: pytest test_it.py::TestItCPU::test_c_cpu" in done.stdout


def test_a_name_taken_by_another_test_is_refused():
    with pytest.raises(devtest.UsageError, match="generates test_a_x_1, which is already"):
        load("""
            @devtest.instantiate_parametrized_tests
            class T(TestCase):
                @devtest.parametrize("x", [1])
                def test_a(self, x): pass
                def test_a_x_1(self): pass
        """)


def test_the_members_of_a_class_are_plain_functions():
    module = load("""
        class A(TestCase):
            @devtest.parametrize("x", [1, 2])
            def test(self, x): pass
        class B(A): pass
        devtest.instantiate_device_type_tests(B, globals())
        devtest.instantiate_parametrized_tests(A)
    """)
    for cls in (module.A, module.BCPU):
        tests = [member for name, member in vars(cls).items() if name.startswith("test")]
        assert len(tests) == 2 and all(map(inspect.isfunction, tests))
    assert not hasattr(module.BCPU, "test")


def test_decorating_a_borrowed_test_leaves_its_owner_alone():
    outcomes = run("""
        class A(TestCase):
            def test(self, device): self.fail()
        class B(TestCase):
            test = devtest.onlyCUDA(A.test)
        borrowed = A.test
        devtest.instantiate_device_type_tests(A, globals())
        devtest.instantiate_device_type_tests(B, globals())
        unittest.expectedFailure(borrowed)
    """)
    assert outcomes.kinds == {"ACPU.test_cpu": "fail", "BCPU.test_cpu": "skip"}


def test_a_device_named_by_a_subclass_or_in_set_up():
    outcomes = run("""
        @devtest.instantiate_parametrized_tests
        class A(TestCase):
            device = "cpu"
            @devtest.onlyCUDA
            @devtest.parametrize("x", [1])
            def test(self, x): pass
        class B(A):
            device = "cuda:1"
        class C(TestCase):
            def setUp(self): self.device_type = "cpu"
            @devtest.skipCPU
            def test(self): pass
    """)
    assert outcomes.kinds == {"A.test_x_1": "skip", "B.test_x_1": "pass", "C.test": "skip"}


def test_other_forms_of_template():
    outcomes = run("""
        import functools
        from hypothesis import given, settings, strategies
        class A(TestCase):
            def helper(self, device, k): assert (device, k) == ("cpu", 1)
            test_partial = functools.partialmethod(helper, k=1)
            @devtest.dtypes(torch.half, torch.int8)
            @settings(database=None, max_examples=2)
            @given(n=strategies.integers())
            def test_below(self, device, dtype, n): pass
            @settings(database=None, max_examples=2)
            @given(n=strategies.integers())
            @devtest.dtypes(torch.half, torch.int8)
            def test_above(self, device, dtype, n): pass
        class B(unittest.IsolatedAsyncioTestCase):
            async def test(self, device): self.fail()
        @devtest.onlyCUDA
        class C(TestCase):
            @classmethod
            def setUpClass(cls): raise RuntimeError("needs a GPU")
            def test(self, device): pass
        for name in "ABC":
            devtest.instantiate_device_type_tests(globals()[name], globals())
    """)
    assert list(outcomes.kinds.values()) == ["pass"] * 5 + ["fail", "skip"], outcomes.texts


def test_a_back_ends_settings_are_those_at_the_time_of_instantiation():
    outcomes = run("""
        operators = [devtest.OpInfo(name, dtypes=[torch.half]) for name in ("neg", "abs", "sin")]

        class Kept(TestCase):
            @devtest.ops(operators)
            def test_op(self, device, dtype, op): pass
            def test_excluded(self, device): pass

        class Excluded(TestCase):
            def test(self, device): pass

        [base] = [b for b in devtest.get_device_type_test_bases() if b.device_type == "cpu"]
        base.set_test_configs(
            op_allowlist=["neg", "abs"],
            op_overrides={"abs": [devtest.SkipInfo()]},
            test_exclusions={"Kept": ["test_excluded"], "Excluded": "*"},
        )
        try:
            devtest.instantiate_device_type_tests(Kept, globals(), only_for="cpu")
            devtest.instantiate_device_type_tests(Excluded, globals(), only_for="cpu")
        finally:
            base.set_test_configs()
    """)
    assert outcomes.kinds == {
        "KeptCPU.test_op_neg_cpu_float16": "pass",
        "KeptCPU.test_op_abs_cpu_float16": "skip",
    }


def test_a_test_with_only_dtypes_waits_for_the_device_instantiation():
    outcomes = run("""
        @devtest.instantiate_parametrized_tests
        class T(TestCase):
            @devtest.dtypes(torch.half)
            def test(self, device, dtype): pass
        devtest.instantiate_device_type_tests(T, globals(), only_for="cpu")
    """)
    assert outcomes.kinds == {"TCPU.test_cpu_float16": "pass"}


@pytest.mark.parametrize("setting", ["op_allowlist = 'add'", "test_exclusions = ['test']"])
def test_a_back_ends_setting_of_the_wrong_type_is_an_error(setting):
    with pytest.raises(devtest.UsageError, match=f"`{setting.split()[0]}` is .* for T on cpu"):
        load(f"class T(TestCase): {setting}\ndevtest.instantiate_device_type_tests(T, globals())")
