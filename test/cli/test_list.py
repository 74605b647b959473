import json

from harness import devtest, write

SUITE = """\
print("noise")
class T(TestCase):
    @devtest.parametrize("shape", [(2, 3)], name_fn=lambda shape: "wide")
    @devtest.dtypes(torch.float16, torch.int8)
    def test_add(self, device, dtype, shape): raise SystemExit

    @devtest.onlyCUDA
    def test_gpu(self, device): pass

    @devtest.expectedFailureCPU
    def test_known(self, device): pass

    @devtest.dtypes
    def test_misused(self, device, dtype): pass

devtest.instantiate_device_type_tests(T, globals())

class Plain(TestCase):
    setUpClass = None
    @devtest.skipIf(True, "not today")
    def test_plain(self): pass
"""
LISTING = """\
test_it.py:7  T.test_add
    TCPU.test_add_wide_cpu_float16  device=cpu shape=(2, 3) dtype=float16
    TCPU.test_add_wide_cpu_int8     device=cpu shape=(2, 3) dtype=int8
test_it.py:11  T.test_gpu
    TCPU.test_gpu_cpu  device=cpu  [skipped: Only runs on cuda]
test_it.py:14  T.test_known
    TCPU.test_known_cpu  device=cpu  [expected failure]
test_it.py:17  T.test_misused
    TCPU.test_misused_cpu  device=cpu  [error: It has @dtypes without arguments. Write `@dtypes(...)`.]
test_it.py:24  Plain.test_plain  [skipped: not today]

6 tests, 2 skipped, 1 expected failure, 1 error
"""  # noqa: E501


def test_each_test_is_shown_under_its_template(tmp_path):
    write(tmp_path, SUITE)
    done = devtest(tmp_path, "list")
    assert (done.returncode, done.stdout, done.stderr) == (0, LISTING, "")


def test_json_with_a_filter_and_a_broken_file(tmp_path):
    write(tmp_path, SUITE)
    write(tmp_path, "import os\nos.abort()", "test_broken.py")
    done = devtest(tmp_path, "list", "--json", "-k", "add", "--dtype", "int8")
    [test] = map(json.loads, done.stdout.splitlines())
    assert (test["location"], test["parameters"]["dtype"]) == ("test_it.py:7", "int8")
    assert done.returncode == 1 and "import (test_broken.py)" in done.stderr
