"""Files stay on torch's framework where a helper patches it, however they come to load that."""

import pytest

TEST = "from T.common_utils import TestCase\n"
PATCH = "from T import common_device_type as types\ntypes.onlyCUDA = types.onlyCPU\n"
NOTE = "patch.py:2 sets common_device_type.onlyCUDA"


@pytest.mark.parametrize(
    ("line", "others"),
    [
        ("import patch", {}),
        ("from middle import x", {"middle": "def f():\n from patch import *"}),
        ("try: import nothing\nexcept ImportError: from . import patch", {}),
        ("import vendor.sub.other", {"vendor__INIT": "import patch", "vendor__sub__other": ""}),
        ("from vendor import sub", {"vendor__INIT": "", "vendor__sub": "from .. import patch"}),
        ("sys.path.append('tools/x')\nimport middle", {"tools__x__middle": "import patch"}),
        ("sys.path.insert(0, 'x')\nimport middle", {"x__middle": "import patch", "middle": ""}),
        ("import space.middle", {"space__middle": "import patch", "other__space": ""}),
        ("importlib.import_module('patch')", {}),
        ("pytest.importorskip('patch')", {}),
        ("", {"conftest": "import patch"}),
        ("", {"conftest": "pytest_plugins = ['other', 'patch']"}),
        ("", {"INIT": "from . import patch"}),
        ("import a", {"a": "import b", "b": "import a, patch"}),
    ],
)
def test_a_file_that_loads_a_patch_stays(migrate, line, others):
    after, *_, report = migrate(TEST + line, patch=PATCH, **others)
    assert after == TEST + line
    assert "test_it.py:1: kept TestCase: it runs with a helper that patches torch's" in report
    assert f"framework: {NOTE}" in report


@pytest.mark.parametrize(
    ("helper", "action"),
    [
        ("from T.opinfo.core import OpInfo\nOpInfo.f = f", "sets opinfo.core.OpInfo.f"),
        (f"{TEST}setattr(TestCase, 'setUp', f)", "patches common_utils.TestCase"),
        ("import T.jit_utils\nT.jit_utils.RUN_CUDA = True", "sets jit_utils.RUN_CUDA"),
        ("from T.common_distributed import TEST_SKIPS\nTEST_SKIPS.update(x)", "changes common_"),
        ("\nvars(import_module(f'T.{name}')).update(x)", "patches or loads a module by"),
        ("\nmock.patch('T.common_utils.SEED', 1).start()", "patches or loads common_utils.SEED"),
        ("\nfrom T.common_device_type import device_type_test_bases", "uses device_type_test_"),
    ],
)
def test_the_kinds_of_patch(migrate, helper, action):
    after, helper_after, report = migrate(TEST + "import helper", helper=helper)
    assert "devtest" not in after + helper_after
    assert f"helper.py:2 {action}" in report


@pytest.mark.parametrize(
    "helper",
    [
        f"{TEST}if __name__ == '__main__':\n    TestCase._default_dtype_check_enabled = True",
        "from T import common_utils\ncommon_utils.SEED = 1234",
        f"{TEST}class Base(TestCase):\n    precision = 1\nBase.precision = 2",
        "from T.common_utils import *\nfrom os.path import *",
        "import patch as",
    ],
)
def test_a_helper_that_patches_nothing_keeps_nothing(project, command, helper):
    test, *_ = project(test_it=TEST + "import helper", helper=helper, patch=PATCH)
    command(".")
    assert test.read_text().startswith("from devtest import TestCase")


def test_a_patch_does_not_reach_files_that_never_load_it(migrate):
    patched, free, *_ = migrate(
        a__test_it=TEST + "import utils",
        b__test_it=TEST + "import utils",
        a__utils=PATCH,
        b__utils="",
        c__conftest=PATCH,
    )
    assert ("devtest" in patched, "devtest" in free) == (False, True)


def test_a_template_that_is_imported_under_a_patch_stays(migrate):
    template, *_, report = migrate(
        upstream__test_ops=TEST,
        vendor__test_ops_xpu="import patch\nwith patch.on():\n    from test_ops import TestOps",
        vendor__patch=PATCH,
    )
    assert template == TEST
    assert "kept TestCase: vendor/test_ops_xpu.py imports it while torch's framework is" in report


@pytest.mark.parametrize(("marker", "start"), [(".git", "test"), ("setup.py", "test"), ("x", ".")])
def test_the_whole_repository_is_read(tmp_path, project, command, monkeypatch, marker, start):
    (tmp_path / marker).touch()
    *staying, free = project(
        test__test_direct=TEST + "from vendor.testing.base import Base",
        test__test_template=TEST,
        other__test_thin="import vendor.testing, test_template",
        src__vendor__INIT="",
        src__vendor__testing__INIT="from . import patch",
        src__vendor__testing__patch=PATCH,
        src__vendor__testing__base=TEST,
        test__test_free=TEST + "import vendor",
    )
    before = [path.read_text() for path in staying]
    monkeypatch.chdir(tmp_path / start)
    assert command(tmp_path / "test").report.count(f"src/vendor/testing/{NOTE}") == 2
    assert [path.read_text() for path in staying] == before
    assert "devtest" in free.read_text()


def test_an_installed_package_is_followed(tmp_path, project, command, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "env")
    test, *_ = project(
        p__test_it=TEST + "import vendor",
        env__vendor__INIT="from vendor import patch",
        env__vendor__patch=PATCH,
    )
    monkeypatch.chdir(test.parent)
    assert f"env/vendor/{NOTE}" in command(".").report
    assert "devtest" not in test.read_text()
