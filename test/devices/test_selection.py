import pytest
from harness import load

import devtest

ONLY, EXCEPT = "PYTORCH_TESTING_DEVICE_ONLY_FOR", "PYTORCH_TESTING_DEVICE_EXCEPT_FOR"


def classes(arguments=""):
    module = load(f"""
        class T(TestCase):
            def test(self, device): pass
        devtest.instantiate_device_type_tests(T, globals(), {arguments})
    """)
    return [name for name in vars(module) if name.startswith("T") and name != "TestCase"]


@pytest.mark.parametrize(
    ("arguments", "variables", "names"),
    [
        ("", {}, ["TCPU"]),
        ("only_for='xla'", {}, []),
        ("only_for=('CPU', 'npu', 'privateuse1')", {}, ["TCPU"]),
        ("except_for=['cpu']", {}, []),
        ("include_lazy=True, only_for='cpu'", {}, ["TCPU", "TLAZY"]),
        ("include_lazy=True", {ONLY: "CPU"}, ["TCPU"]),
        ("include_lazy=True", {ONLY: " cpu, lazy ,"}, ["TCPU", "TLAZY"]),
        ("include_lazy=True", {EXCEPT: "cuda,Cpu"}, ["TLAZY"]),
        ("only_for='xla'", {"PYTORCH_TESTING_DEVICE_FOR_CUSTOM": "cpu"}, ["TCPU"]),
    ],
)
def test_selection(monkeypatch, arguments, variables, names):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert classes(arguments) == names


@pytest.mark.parametrize(
    ("arguments", "variables", "text"),
    [
        ("", {ONLY: "cdua"}, "Did you mean 'cuda'"),
        ("", {EXCEPT: "cup"}, "Did you mean 'cpu'"),
        ("", {ONLY: "cpu,xla"}, "xla, which this machine does not have"),
        ("", {ONLY: "cpu", EXCEPT: "cpu"}, "both name cpu"),
        ("only_for='gpu'", {}, "not a device type"),
        ("only_for='cpu', except_for='cpu'", {}, "both name cpu"),
    ],
)
def test_a_bad_choice_is_an_error(monkeypatch, arguments, variables, text):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(devtest.UsageError, match=text):
        classes(arguments)


def test_only_a_named_device_type_can_be_registered():
    with pytest.raises(devtest.UsageError, match="sets `name`"):
        devtest.register_device_type(devtest.DeviceType())
