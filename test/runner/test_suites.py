import pytest
from harness import devtest, write

from devtest.cli import main

TEST = "class {}(TestCase):\n    def test(self): pass\n"
FILES = {
    "test_a.py": "devtest.register_cpu_ci(1, 'quick')\n" + TEST.format("A"),
    "test_b.py": "from devtest import register_cuda_ci as gpu\n"
    "gpu(est_time=2.5, suite='quick', disabled=None)\n" + TEST.format("B"),
    "test_c.py": "import pytest\ndevtest.register_cpu_ci(1, 'quick', nightly=True)\n"
    "class TestC:\n    def test(self): assert 1 == pytest.approx(1)\n",
    "test_d.py": "devtest.register_cpu_ci(1, 'quick', disabled='flaky')\nraise SystemExit",
    "test_e.py": "devtest.register_cpu_ci(1, 'other')\nraise SystemExit",
}


@pytest.fixture
def project(tmp_path):
    for name, source in FILES.items():
        write(tmp_path, source, name)
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "passed"),
    [
        ([], ["A.test", "B.test"]),
        (["--nightly"], ["A.test", "B.test", "TestC.test"]),
        (["--device", "cpu"], ["A.test"]),
    ],
)
def test_a_suite_is_chosen_without_importing_the_other_files(project, flags, passed):
    done = devtest(project, "run", "--suite", "quick", *flags)
    assert done.events.outcomes == {"import": "skipped", **dict.fromkeys(passed, "passed")}
    assert done.events.results["import"]["reason"] == "Disabled: flaky" and done.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (b"pass", "test_f.py belongs to no suite"),
        (
            b"register_cpu_ci(1, 'quick', disabled=WHY)",
            "test_f.py:1: register_cpu_ci: disabled must",
        ),
        (
            b"\nif GPU:\n    register_cuda_ci(1, 'quick')",
            "test_f.py:3: register_cuda_ci: it must be",
        ),
        (b"register_cpu_ci(1, 'quick', nightly='no')", "nightly must be True or False"),
        (b"register_cpu_ci('quick', 1)", "est_time must be seconds"),
        (b"register_cpu_ci(1, 'quick', disabled='')", "disabled must be a reason"),
        (b"register_cpu_ci(1, 'quick', disabled='None')", "disabled must be a reason"),
        (b"register_cpu_ci(1" + b"0" * 400 + b", 'quick')", "est_time must be seconds"),
        (b"register_cpu_ci(" + b"1+" * 600 + b"1, 'quick')", "est_time must be a constant"),
        ("register_cpu_ci(1, 'quick')".encode("utf-16"), "cannot be read: save it as UTF-8"),
        (
            b"register_cpu_ci(1, 'quik')\nregister_cuda_ci(1, 'Quik ')",
            "test_f.py is registered for the suite 'Quik ', so it would not run",
        ),
        (b"register_cpu_ci(**OPTIONS)", "missing a required argument"),
        (b"register_cdua_ci(1, 'quick')", "Did you mean 'register_cuda_ci'?"),
        (b"register_cpu_ci(1, 'quick')\n(", "test_f.py:2: its registrations cannot be read"),
        (b"\xef\xbb\xbf\r\nregister_cpu_ci(1, 'x')\r\n", "suite 'quik'. Did you mean 'quick'?"),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_a_doubtful_registration_is_an_error(project, monkeypatch, capsys, source, complaint):
    (project / "test_f.py").write_bytes(source)
    monkeypatch.chdir(project)
    with pytest.raises(SystemExit) as stop:
        main(["run", "--suite", "quik"])
    assert stop.value.code == 2 and complaint in capsys.readouterr().err
