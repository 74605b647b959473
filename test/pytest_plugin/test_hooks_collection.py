"""Choosing tests by name and by flag."""

import pytest

SUITE = """
class Toy(devtest.DeviceType):
    name = "toy"
devtest.register_device_type(Toy())

def samples(op, device, dtype, requires_grad, **options):
    return [devtest.SampleInput(torch.tensor(float(n))) for n in range(2)]

OPS = [
    devtest.OpInfo(name, dtypes=[torch.float32], sample_inputs_func=samples)
    for name in ("sin", "sinh")
]

class TestFoo(TestCase):
    @classmethod
    def setUpClass(cls):
        assert "ready" not in vars(cls), "set up twice"
        cls.ready = True

    @devtest.dtypes(torch.float16, torch.bfloat16)
    def test_add(self, device, dtype): assert self.ready
    def test_addmm(self, device): pass
devtest.instantiate_device_type_tests(TestFoo, globals(), only_for=("cpu", "toy"))

class TestOps(TestCase):
    @devtest.ops(OPS)
    def test_op(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            print("drew", op.name, sample.input.item())
devtest.instantiate_device_type_tests(TestOps, globals(), only_for="cpu")

@devtest.instantiate_parametrized_tests
class TestPlain(unittest.TestCase):
    @devtest.parametrize("x", ["aten::add", "a[1]"])
    def test_odd(self, x): pass
    def test_bare(self): pass

def test_function(): pass
"""
ADD_CPU = {f"TestFooCPU::test_add_cpu_{dtype}" for dtype in ("float16", "bfloat16")}
ADD_TOY = {f"TestFooTOY::test_add_toy_{dtype}" for dtype in ("float16", "bfloat16")}
ADDMM_CPU, ADDMM_TOY = {"TestFooCPU::test_addmm_cpu"}, {"TestFooTOY::test_addmm_toy"}
FOO = ADD_CPU | ADD_TOY | ADDMM_CPU | ADDMM_TOY
SIN, SINH = ({f"TestOpsCPU::test_op_{name}_cpu_float32"} for name in ("sin", "sinh"))
COLONS, BRACKETS = {"TestPlain::test_odd_x_aten::add"}, {"TestPlain::test_odd_x_a[1]"}
DEVICELESS = COLONS | BRACKETS | {"TestPlain::test_bare", "test_function"}
ALL = FOO | SIN | SINH | DEVICELESS


@pytest.fixture(autouse=True)
def suite(project):
    project.tests(SUITE)


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        ("", ALL),
        ("::TestFoo", FOO),
        ("::TestFoo::test_add", ADD_CPU | ADD_TOY),
        ("::TestFooTOY::test_add ::test_function", ADD_TOY | {"test_function"}),
        ("::TestFoo::test_addmm_cpu", ADDMM_CPU),
        ("::TestFooCPU::test_addmm_cpu ::TestFooCPU::test_add", ADDMM_CPU | ADD_CPU),
        ("::TestFoo::test_add ::TestFooCPU ::TestFoo::test_addmm", FOO),
        ("::TestPlain::test_odd", COLONS | BRACKETS),
        ("::TestPlain::test_odd_x_aten::add ::TestPlain::test_odd_x_a[1]", COLONS | BRACKETS),
        ("--deselect ::TestFoo::test_add", ALL - ADD_CPU - ADD_TOY),
        ("--deselect ::TestFoo::test_addmm_toy --deselect ::TestOps", ALL - ADDMM_TOY - SIN - SINH),
        ("--device TOY", ADD_TOY | ADDMM_TOY | DEVICELESS),
        ("--dtype=half --devtest-device cpu", {"TestFooCPU::test_add_cpu_float16"}),
        ("::TestFoo --dtype half --dtype bfloat16", ADD_CPU | ADD_TOY),
        ("--op sin", SIN),
        ("--op sin,sinh", SIN | SINH),
        ("-k addmm", ADDMM_CPU | ADDMM_TOY),
    ],
)
def test_exactly_the_chosen_tests_run_once(project, words, chosen):
    run = project.run(*(f"test_it.py{w}" if w.startswith("::") else w for w in words.split()))
    assert run.outcomes == dict.fromkeys(chosen, "passed") and run.status == 0


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ("test_it.py::TestFoo::test_adm", 4, "Did you mean 'test_addmm'?"),
        ("test_it.py::TestFo", 4, "not found"),
        ("test_it.py::TestFoo::test_add --dtype int8", 5, "no tests ran"),
        ("--op sine", 4, "--op names 'sine', which no test here has. Did you mean 'sin'?"),
        ("--op sin,coz", 4, "--op names 'coz'"),
        ("--op=", 4, "--op needs a comma-separated list"),
        ("--dtype flaot32", 4, "Did you mean 'float32'?"),
        ("--device cdua", 4, "--device names 'cdua', which is not a device type"),
        ("--device xla", 4, "--device asks for xla, which this machine does not have"),
        ("--seed x", 4, "--seed must be an integer"),
        ("--sample 2", 5, "no test has the sample that was asked for"),
        ("-k var", 5, "deselected"),
        ("-k wrap", 5, "deselected"),
    ],
)
def test_a_choice_of_nothing_is_not_green(project, words, status, text):
    run = project.run(*words.split())
    assert run.status == status and text in run.output
    assert "passed" not in run.outcomes.values()


def test_one_sample(project):
    run = project.run("--sample", "1", "-s")
    assert run.outcomes == dict.fromkeys(SIN | SINH, "passed") and run.status == 0
    assert "drew sin 1.0" in run.output and "drew sin 0.0" not in run.output


@pytest.mark.workers
def test_xdist_workers_agree_on_a_choice_by_source_name(project):
    run = project.run("-n2", "test_it.py::TestFoo::test_add", "--dtype", "half,bfloat16")
    assert run.outcomes == dict.fromkeys(ADD_CPU | ADD_TOY, "passed") and run.status == 0


@pytest.mark.workers
@pytest.mark.parametrize(
    ("flag", "status", "text"),
    [("--op=sine", 4, "Did you mean 'sin'?"), ("--sample=2", 5, "no test has the sample")],
)
def test_a_choice_of_nothing_is_not_green_under_xdist(project, flag, status, text):
    run = project.run("-n1", flag)
    assert run.status == status and text in run.output


def test_last_failed_within_a_source_name(project):
    project.tests(SUITE.replace("assert self.ready", "assert dtype is torch.half"))
    assert project.run().status == 1
    run = project.run("--lf", "test_it.py::TestFoo::test_add", "--device=cpu")
    assert run.outcomes == {"TestFooCPU::test_add_cpu_bfloat16": "failed"}


@pytest.mark.parametrize(
    ("words", "built"),
    [("test_it.py::T::test_b_n_7_cpu", 1), ("test_it.py::T::test_a", 3), ("--dtype=int8", 3)],
)
def test_only_the_chosen_tests_are_built(project, words, built):
    project.tests("""
        def counted(function):
            print("built")
            return function

        class T(TestCase):
            @devtest.decorateIf(counted, lambda arguments: True)
            @devtest.parametrize("n", range(3))
            @devtest.dtypes(torch.int8)
            def test_a(self, device, dtype, n): pass

            @devtest.decorateIf(counted, lambda arguments: True)
            @devtest.parametrize("n", range(50))
            def test_b(self, device, n): pass
        devtest.instantiate_device_type_tests(T, globals(), only_for="cpu")
    """)
    run = project.run("-s", words)
    assert run.output.count("built") == len(run.outcomes) == built
