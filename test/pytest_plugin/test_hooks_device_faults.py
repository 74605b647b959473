"""Device faults and serial tests, with and without xdist."""

import pytest

FRAGILE = """
import os, time

class Fragile(devtest.DeviceType):
    name = "fragile"
    poisoned = False

    def synchronize(self):
        if self.poisoned:
            raise RuntimeError("device-side assert triggered")

fragile = Fragile()
devtest.register_device_type(fragile)

def poison(*ignored):
    fragile.poisoned = True

@pytest.fixture
def before(): poison()

@pytest.fixture
def after():
    yield
    poison()

class A(TestCase):
    def test(self): pass

{}

class C(TestCase):
    def test(self): fragile.synchronize()
"""
B = "class B(TestCase):\n "


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        (B + "def test(self): poison()", "failed"),
        (B + "def test(self): poison(); fragile.synchronize()", "failed"),
        (B + "def test(self): poison(); pytest.skip()", "failed"),
        (B + "def test(self): poison(); pytest.xfail()", "failed"),
        (B + "@pytest.mark.xfail\n def test(self): poison(); fragile.synchronize()", "failed"),
        (B + "def test(self, before): pass", "error"),
        (B + "def test(self, after): pass", "passed+error"),
        (B + "setUpClass = poison\n def test(self): pass", "error"),
        (B + "tearDownClass = poison\n def test(self): pass", "passed+error"),
        ("def test_function(): poison()", "passed+error"),
    ],
)
def test_one_test_is_blamed_and_the_run_stops_red(project, source, outcome):
    project.tests(FRAGILE.format(source))
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", outcome] and run.status == 1
    assert "left fragile unusable; later tests not run: 1" in run.output


def test_a_plugin_that_retries_failures_cannot_turn_a_fault_into_a_skip(project):
    project.add(
        "conftest.py",
        """
        from _pytest.runner import runtestprotocol

        def pytest_runtest_protocol(item, nextitem):
            if item.parent.name == "B":
                runtestprotocol(item, log=False, nextitem=nextitem)
                item.obj  # Such plugins renew the instance.
        """,
    )
    project.tests(FRAGILE.format(B + "def test(self): poison()"))
    assert project.run().outcomes == {"A::test": "passed", "B::test": "error"}


MANY = """
class B(TestCase):
    @devtest.parametrize("n", range(9))
    def test(self, n):
        fragile.synchronize()
        if n in (0, 6):
            poison()
devtest.instantiate_parametrized_tests(B)

@pytest.fixture(scope="session", autouse=True)
def tidy():
    open(f"open-{os.getpid()}", "w").close()
    yield
    os.remove(f"open-{os.getpid()}")
"""
EXPECTED = {f"B::test_n_{n}": "failed" if n in (0, 6) else "passed" for n in range(9)}
EXPECTED |= {"A::test": "passed", "C::test": "passed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "-n1",
        pytest.param("-n1 --dist=loadscope", marks=pytest.mark.workers),
        pytest.param("-n2", marks=pytest.mark.workers),
        pytest.param("-n2 --dist=worksteal", marks=pytest.mark.workers),
        pytest.param("-n2 --dist=loadfile", marks=pytest.mark.workers),
        pytest.param("-n2 --dist=loadgroup", marks=pytest.mark.workers),
        pytest.param("-n1 --dist=each", marks=pytest.mark.workers),
    ],
)
def test_under_xdist_every_other_test_runs_once_on_a_sound_device(project, words):
    project.tests(FRAGILE.format(MANY))
    run = project.run(*words.split(), "--max-worker-restart=0")
    assert run.outcomes == EXPECTED and run.status == 1
    assert "crashed" not in run.output and not list(project.folder.glob("open-*"))


@pytest.mark.workers
def test_under_xdist_exitfirst_still_stops(project):
    project.tests(FRAGILE.format(MANY))
    run = project.run("-n1", "-x")
    assert run.outcomes == {"A::test": "passed", "B::test_n_0": "failed"} and run.status


@pytest.mark.workers
def test_a_serial_test_runs_alone_under_xdist(project):
    project.tests("""
        import glob, os, time

        def company(n):
            open(f"busy-{n}", "w").close()
            time.sleep(0.05)
            seen = glob.glob("busy-*")
            os.remove(f"busy-{n}")
            return len(seen) - 1

        class T(TestCase):
            @devtest.parametrize("n", range(12))
            def test_any(self, device, n): company(n)

            @devtest.serialTest()
            @devtest.parametrize("n", range(20, 26))
            def test_serial(self, device, n): assert company(n) == 0
        devtest.instantiate_device_type_tests(T, globals())
    """)
    assert list(project.run("-n2").outcomes.values()) == ["passed"] * 18
