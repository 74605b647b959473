"""Device types that come from installed packages, and back ends that need no code."""

import shutil
from pathlib import Path

import pytest
from harness import load, python, write

import devtest
from devtest.devices import registry

ONLY, EXCEPT = "PYTORCH_TESTING_DEVICE_ONLY_FOR", "PYTORCH_TESTING_DEVICE_EXCEPT_FOR"
EXAMPLE = Path(__file__).parents[2] / "examples" / "device_plugin"
TEMPLATE = """
class T(TestCase):
    def test(self, device):
        x = torch.ones(3, device=device)
        print(x.device)
        self.assertEqual(x + x, torch.full((3,), 2.0))
devtest.instantiate_device_type_tests(T, globals(), {})
"""
DOUBLE = """
class U(TestCase):
    @devtest.dtypes(torch.float64)
    def test(self, device, dtype): pass
devtest.instantiate_device_type_tests(U, globals())
"""


def test_the_example_is_found_once_it_is_installed(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "source")
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    done = python(tmp_path, "-m", "pip", "install", *offline, "--target", "site", "./source")
    assert done.returncode == 0, done.stderr
    path = write(tmp_path, TEMPLATE.format("") + DOUBLE)
    done = python(tmp_path, path, "-v", PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 0 and "TACME.test_acme" in done.stderr, done.stderr
    assert done.stdout.split() == ["lazy:0", "cpu"]
    assert "OK (skipped=1)" in done.stderr and "no double precision" in done.stderr


@pytest.fixture
def install(tmp_path, monkeypatch, request):
    """Lay out a package as pip would, for this test alone. Its module is named after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    monkeypatch.setattr(registry, "_registered", set(registry._registered))
    request.addfinalizer(registry._active_types.cache_clear)
    request.addfinalizer(registry.installed_plugins.cache_clear)

    def install(source, name="toy", package="toy_kit"):
        info = tmp_path / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[devtest.devices]\n{name} = {tmp_path.name}:Toy")
        (tmp_path / f"{tmp_path.name}.py").write_text(f"import devtest\n{source}")
        registry.installed_plugins.cache_clear()
        return tmp_path.name

    return install


def classes(arguments=""):
    return [name for name in vars(load(TEMPLATE.format(arguments))) if name[:2] in ("TC", "TT")]


TOY = "class Toy(devtest.DeviceType):\n name = 'toy'\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (TOY, ["TCPU", "TTOY"]),
        (TOY + "Toy = Toy()", ["TCPU", "TTOY"]),
        (TOY + "devtest.register_device_type(Toy())", ["TCPU", "TTOY"]),
        (TOY + " def is_available(self): return False", ["TCPU"]),
        (TOY.replace("DeviceType", "Accelerator"), ["TCPU"]),
    ],
    ids=["class", "instance", "registers", "absent", "no module"],
)
def test_what_an_entry_point_may_name(install, source, expected):
    install(source)
    assert classes() == expected


def test_a_plugin_may_be_imported_first_and_use_devtest_meanwhile(install):
    __import__(install("devtest.get_all_device_types()\n" + TOY))
    assert classes() == ["TCPU", "TTOY"]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (
            "import toy_driver",
            "cannot be loaded: ModuleNotFoundError: No module named 'toy_driver'",
        ),
        ("", "cannot be loaded: AttributeError"),
        (TOY + " def is_available(self): raise OSError('no driver')", "OSError: no driver"),
        ("Toy = 3", "gives 3, which is not a DeviceType"),
        (TOY.replace("'toy'", "'other'"), "name is 'other', and not 'toy'"),
    ],
    ids=["import", "attribute", "probe", "type", "name"],
)
def test_a_broken_plugin_is_named_until_it_is_left_out(install, monkeypatch, source, text):
    install(source)
    for _ in range(2):
        with pytest.raises(devtest.UsageError, match=f"(?s)of toy_kit .*{text}.*{EXCEPT}=toy"):
            classes()
    with monkeypatch.context() as patch:
        patch.setenv(ONLY, "cpu")
        assert classes("except_for='toy'") == ["TCPU"]
    monkeypatch.setenv(EXCEPT, "cuda,TOY")
    assert classes() == ["TCPU"]


def test_two_plugins_of_one_name_are_refused(install):
    install(TOY)
    install(TOY, package="rival")
    with pytest.raises(devtest.UsageError, match=r"rival.*toy_kit|toy_kit.*rival"):
        classes()


def test_a_misspelt_plugin_is_suggested(install, monkeypatch):
    install(TOY)
    monkeypatch.setenv(ONLY, "toyy")
    with pytest.raises(devtest.UsageError, match="Did you mean 'toy'"):
        classes()


BACK_ENDS = """
import types
from unittest import mock
for module in (torch.mps, torch.xpu, torch.mtia):
    mock.patch.multiple(module, is_available=lambda: True, device_count=lambda: 1).start()
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", types.SimpleNamespace(is_available=lambda: True))

def generated(**options):
    class T(TestCase):
        def test(self, device): pass
    scope = {}
    devtest.instantiate_device_type_tests(T, scope, **options)
    print(*(cls.get_primary_device() for cls in scope.values()))

generated()
generated(allow_mps=True, allow_xpu=True)
generated(only_for=["mtia", "privateuse1"])
mock.patch.dict("os.environ", PYTORCH_TESTING_DEVICE_FOR_CUSTOM="xpu").start()
generated()
"""


def test_torchs_back_ends_and_a_vendors_are_found_with_no_code(tmp_path):
    done = python(tmp_path, write(tmp_path, BACK_ENDS))
    lines = ["cpu npu:0", "cpu mps:0 xpu:0 npu:0", "mtia:0 npu:0", "cpu xpu:0 npu:0"]
    assert done.stdout.splitlines() == lines, done.stderr
