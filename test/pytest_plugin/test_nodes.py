import pytest

MARKED = """
import warnings

@pytest.fixture
def flag(monkeypatch): monkeypatch.setattr(torch, "flag", True, raising=False)

class T(TestCase):
    @pytest.mark.skip
    @devtest.dtypes(torch.int8)
    def test_skip(self, device, dtype): assert False

    @devtest.dtypes(torch.int8)
    @pytest.mark.skipif(True, reason="no")
    def test_skipif(self, device, dtype): assert False

    @pytest.mark.xfail(strict=True)
    @devtest.parametrize("n", [0, 1])
    def test_xfail(self, device, n): assert n

    @pytest.mark.filterwarnings("error")
    def test_warnings(self, device): warnings.warn("now an error")

    @devtest.parametrize("n", [
        0, devtest.subtest(1, decorators=[pytest.mark.usefixtures("flag"), pytest.mark.heavy]), 2
    ])
    def test_uses(self, device, n): assert hasattr(torch, "flag") == (n == 1)

@pytest.mark.heavy
@pytest.mark.usefixtures("flag")
class U(TestCase):
    def test(self, device): assert torch.flag

for template in (T, U):
    devtest.instantiate_device_type_tests(template, globals())
del template
"""


def test_marks_on_templates_variants_and_classes(project):
    project.tests(MARKED)
    heavy = {"TCPU::test_uses_n_1_cpu": "passed", "UCPU::test_cpu": "passed"}
    assert project.run("-m", "heavy").outcomes == heavy
    assert project.run().outcomes == heavy | {
        "TCPU::test_skip_cpu_int8": "skipped",
        "TCPU::test_skipif_cpu_int8": "skipped",
        "TCPU::test_xfail_n_0_cpu": "xfailed",
        "TCPU::test_xfail_n_1_cpu": "failed",
        "TCPU::test_warnings_cpu": "failed",
        "TCPU::test_uses_n_0_cpu": "passed",
        "TCPU::test_uses_n_2_cpu": "passed",
    }


def test_locations_and_tracebacks_point_at_the_template(project):
    project.tests(MARKED)
    run = project.run("test_it.py::T::test_xfail", "--runxfail")
    path, line, _ = run.locations["TCPU::test_xfail_n_0_cpu"]
    assert "mark.xfail" in (project.folder / path).read_text().splitlines()[line]
    assert f"test_it.py:{line + 3}: AssertionError" in run.output
    assert "variants.py" not in run.output


def test_fixtures_as_arguments(project):
    project.tests("""
        import asyncio, functools, os
        from unittest import mock

        def with_tmpdir(test):
            return functools.wraps(test)(lambda self, **rest: test(self, "own", **rest))

        def without_keywords(test):
            return functools.wraps(test)(lambda self: test(self, "own"))

        class T(TestCase):
            @pytest.fixture(autouse=True)
            def prepare(self, request): self.called = request.function.__name__

            @pytest.fixture
            def own(self): return self

            @devtest.precisionOverride({torch.float32: 1})
            @devtest.dtypes(torch.float32)
            def test_all(self, device, tmp_path, dtype, monkeypatch, own, request, cache=None):
                assert tmp_path.is_dir() and own is self and cache is None
                assert self.called == "test_all" and request.node.name == "test_all_cpu_float32"
                self.assertEqual(torch.zeros(1), torch.full((1,), 0.5))

            @mock.patch("os.getlogin")
            def test_mock(self, cache, device, tmp_path):
                assert cache is os.getlogin and tmp_path.is_dir()

            @with_tmpdir
            def test_same_name(self, tmpdir, device, tmp_path):
                assert tmpdir == "own" and tmp_path.is_dir()
        devtest.instantiate_device_type_tests(T, globals())

        class Plain(TestCase):
            @devtest.slowTestIf(False)
            def test(self, capsys):
                print("x")
                assert capsys.readouterr().out == "x\\n"

            @without_keywords
            def test_same_name(self, tmpdir): assert tmpdir == "own"

        @devtest.instantiate_parametrized_tests
        class Async(unittest.IsolatedAsyncioTestCase):
            @devtest.parametrize("n", [1])
            async def test(self, n, tmp_path):
                await asyncio.sleep(0)
                self.skipTest(tmp_path.name)

        @devtest.instantiate_parametrized_tests
        class TestBare:
            @devtest.parametrize("n", [1])
            def test(self, n, tmp_path): assert n == 1 and tmp_path.is_dir()
    """)
    run = project.run()
    assert run.outcomes.pop("Async::test_n_1") == "skipped"
    assert list(run.outcomes.values()) == ["passed"] * 6


def test_pytests_parameters_multiply_the_variants(project):
    project.add(
        "conftest.py",
        """
        def pytest_generate_tests(metafunc):
            if "hooked" in metafunc.fixturenames:
                metafunc.parametrize("hooked", ["h"])
        """,
    )
    project.tests("""
        @pytest.fixture(params=["p", "q"])
        def letter(request): return request.param

        class T(TestCase):
            @pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.xfail)])
            @devtest.dtypes(torch.int8, torch.int16)
            def test_mark(self, device, dtype, n): assert n == 1

            def test_fixture(self, device, letter, hooked): assert letter + hooked == "ph"
        devtest.instantiate_device_type_tests(T, globals())
    """)
    second = {f"TCPU::test_mark_cpu_int{bits}[2]": "xfailed" for bits in (8, 16)}
    assert project.run("test_it.py::T::test_mark[2]").outcomes == second
    assert project.run().outcomes == second | {
        "TCPU::test_mark_cpu_int8[1]": "passed",
        "TCPU::test_mark_cpu_int16[1]": "passed",
        "TCPU::test_fixture_cpu[p-h]": "passed",
        "TCPU::test_fixture_cpu[q-h]": "failed",
    }


TEMPTING_FIXTURES = """
@pytest.fixture
def device(): return "cpu"

@pytest.fixture
def n(): return 1

"""
INSTANTIATE = "\ndevtest.instantiate_device_type_tests(TestIt, globals())"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("class TestIt(TestCase):\n def test(self, device): pass", "never instantiated"),
        (
            "class TestIt(TestCase):\n @devtest.parametrize('n', [1, 2])\n def test(self, n): pass",
            "never instantiated",
        ),
        (
            "class TestIt(TestCase):\n @pytest.mark.xfail\n def test(self, device): pass",
            "never instantiated",
        ),
        (
            "class TestIt:\n @devtest.parametrize('n', [1, 2])\n def test(self, n): pass",
            "nothing instantiated it",
        ),
        (
            "@pytest.mark.xfail\n@devtest.dtypes(torch.int8)\ndef test(device): pass",
            "nothing instantiated it",
        ),
        (
            "class TestIt(TestCase):\n def test(self, device, tmp_pth): pass" + INSTANTIATE,
            "takes `tmp_pth`, which nothing supplies",
        ),
        (
            "class TestIt(TestCase):\n @pytest.mark.parametrize('device', ['cpu'])\n"
            " def test(self, device): pass" + INSTANTIATE,
            "gets `device` both from devtest and from pytest.mark.parametrize",
        ),
        (
            "class TestIt(devtest.MultiProcessTestCase):\n def test(self, tmp_path): pass",
            "cannot reach the processes of its ranks",
        ),
    ],
)
def test_a_misuse_is_red_and_explained(project, source, text):
    project.tests(TEMPTING_FIXTURES + source)
    run = project.run()
    assert run.status == 1 and text in run.output
