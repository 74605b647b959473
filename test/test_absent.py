import inspect
import pickle
from unittest import mock

import pytest
from harness import python

import devtest
from devtest import absent


@pytest.mark.parametrize("name", devtest.__all__)
def test_each_public_name_resolves(name):
    assert not inspect.ismodule(getattr(devtest, name))


def test_a_star_import_gives_every_name():
    names = {}
    exec("from devtest import *", names)
    assert set(devtest.__all__) <= set(names)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("python_ref_db", "Use op_db"),
        ("skipIfMps", "now spelt skipIfMPS"),
        ("parameterize", "Did you mean 'parametrize'?"),
        ("zzz", "If it exists in torch.testing._internal, you can keep importing it"),
    ],
)
def test_a_missing_name_comes_with_advice(name, advice):
    with pytest.raises(AttributeError, match=f"has no attribute '{name}'") as by_attribute:
        getattr(devtest, name)
    with pytest.raises(ImportError, match=f"cannot import name '{name}'") as by_import:
        exec(f"from devtest import IS_LINUX, {name} as other", {})
    assert advice in str(by_attribute.value)
    assert advice in str(by_import.value)
    assert advice in repr(pickle.loads(pickle.dumps(by_attribute.value)))


def test_the_advice_survives_the_specializing_of_a_hot_function():
    def attempt():
        try:
            from devtest import python_ref_db
        except ImportError as error:
            return str(error)
        return python_ref_db

    assert all("Use op_db" in attempt() for _ in range(100))


def test_no_advice_is_about_a_name_that_exists():
    assert not set(" ".join(absent._ADVICE).split()) & set(devtest.__all__)


def test_probing_and_patching_work_as_on_any_module():
    assert not hasattr(devtest, "python_ref_db")
    assert getattr(devtest, "python_ref_db", None) is None
    assert inspect.unwrap(devtest) is devtest
    before = devtest.FILE_SCHEMA
    with mock.patch("devtest.FILE_SCHEMA", "x"), mock.patch("devtest.extra", 1, create=True):
        assert (devtest.FILE_SCHEMA, devtest.extra) == ("x", 1)
    assert before == devtest.FILE_SCHEMA
    assert not hasattr(devtest, "extra")


def test_submodules_import_even_in_a_circle(tmp_path):
    (tmp_path / "circle.py").write_text("from devtest import circle\n")
    source = "import devtest; devtest.__path__.append('.'); from devtest import circle, settings"
    assert python(tmp_path, "-c", source).stderr == ""


def test_an_error_inside_a_module_is_not_mistaken_for_a_missing_name(monkeypatch):
    monkeypatch.setattr(devtest, "_load", mock.Mock(side_effect=AttributeError("the cause")))
    with pytest.raises(AttributeError, match=r"^the cause$"):
        devtest.__getattr__("TestCase")
