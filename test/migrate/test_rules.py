"""What stays with torch's framework, because a test would otherwise mean something else."""

import ast

import pytest

UTILS = "from T.common_utils import TestCase, parametrize, run_tests\n"
SKIP = "from T.common_device_type import instantiate_device_type_tests as make, onlyCUDA\n"
TORCHS = "from T.common_quantization import QuantizationTestCase as Kept\n"
SKIPPED = "    @onlyCUDA\n    def test_a(self): ...\n"


def moved(text):
    imports = (n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.ImportFrom))
    return {alias.name for n in imports if n.module == "devtest" for alias in n.names}


def test_the_names_that_describe_the_gpu_move(migrate):
    names = {"CUDA_DEVICE", "IS_SM12X", "xfailIfSM89", "xfailIfSM100OrLater"}
    text, _ = migrate(f"from T.common_cuda import {', '.join(sorted(names))}\n")
    assert moved(text) == names


def test_a_name_with_no_counterpart_is_listed_with_advice(migrate):
    _, report = migrate("\nfrom T.common_utils import (\nIS_CI,\nabsent,\nretry)\n")
    assert "test_it.py:4: kept absent: no counterpart\n" in report
    assert "test_it.py:5: kept retry: no counterpart. " in report
    assert report.endswith("Rewrote 1 of 1 files. Files still on torch's framework: 1.\n")


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("import T.common_utils as u\nu.TEST_WITH_SLOW = True", "line 3 sets common_utils.TEST_"),
        ("import T.common_utils as u\nu.SEED = 7", "sets common_utils.SEED"),
        ("import T.common_utils as u\nu.SEED += 1234", "sets common_utils.SEED"),
        ("import T.common_cuda\ndel T.common_cuda.TEST_CUDA", "sets common_cuda.TEST_CUDA"),
        ("mock.patch('T.common_utils.IS_CI', True)", "loads common_utils.IS_CI by its name"),
        ("mock.patch(f'T.common_utils.{flag}', True)", "by its name"),
        ("from T import common_utils as u\npatch.object(u, 'IS_CI')", "patches common_utils"),
        ("import torch\nsetattr(T.common_utils, 'SEED', 1)", "patches common_utils"),
        ("from T.common_distributed import TIMEOUT_OVERRIDE", "uses TIMEOUT_OVERRIDE"),
        ("import torch\nT.common_dtype.all_types", "uses common_dtype without importing it"),
        ("import T.common_cuda\ndef f(devtest): T.common_cuda.TEST_CUDA", "the name `devtest`"),
        ("from T.common_cuda import *\nfrom helpers import *", "names helpers"),
        ("from unittest import skip\nfrom T.common_cuda import *", "would hide skip"),
    ],
)
def test_a_file_that_could_change_its_meaning_stays_whole(migrate, lines, reason):
    after, report = migrate(UTILS + lines)
    assert after == UTILS + lines
    assert reason in report


@pytest.mark.parametrize(
    "source",
    [
        "from T import common_utils as u\nu.IS_CI, u.absent\n",
        "import T.common_utils\nT.common_utils.IS_CI, T.common_utils.absent\n",
        "import torch\nfrom T.common_utils import IS_CI\nT.common_utils.absent\n",
        "from T.common_utils import *\nIS_CI\ndef f(): absent\ndef g(absent): ...\n",
        "from T.common_utils import IS_CI\nfrom T.common_utils import *\nabsent\n",
    ],
)
def test_a_module_stays_for_one_name_without_a_counterpart(migrate, source):
    after, report = migrate(source)
    assert after == source
    assert "kept absent: no counterpart" in report


@pytest.mark.parametrize(
    ("lines", "stay"),
    [
        (TORCHS + "class A(Kept): ...\nclass B(TestCase): ...", ""),
        (TORCHS + "class A(TestCase): ...\nclass B(Kept, A): ...", "TestCase"),
        (TORCHS + "A = TestCase if 1 else object\nclass B(Kept, A): ...", "TestCase"),
        ("import torch\nclass A(torch._dynamo.test_case.TestCase, TestCase): ...", "TestCase"),
        ("class A(TestCase):\n def test(self): self.generate_simple_inputs()", "TestCase"),
        ("class M:\n def _check_return_codes(self): ...\nclass A(M, TestCase): ...", "TestCase"),
        ("from torch._inductor import test_case as t\nclass A(TestCase): t.run_tests", "TestCase"),
        ("from T.jit_utils import freeze\nclass A(TestCase): ...", "TestCase run_tests"),
        (
            "import T.common_utils as u\nu.absent, u.instantiate_parametrized_tests",
            "parametrize",
        ),
        (
            "from T.common_pruning import *\ninstantiate_parametrized_tests",
            "parametrize run_tests TestCase",
        ),
        ("TestCase.precision = 0.1\nclass A(TestCase): ...", ""),
        (TORCHS + "TestCase.precision = 0.1\nclass A(Kept): ...", "TestCase"),
        (TORCHS + "patch.object(TestCase, 'setUp')\nclass A(Kept): ...", "TestCase"),
        ("test.parametrize_fn", "parametrize"),
    ],
)
def test_mixtures_of_bases_generators_and_runners(migrate, lines, stay):
    after, report = migrate(UTILS + lines)
    assert moved(after) == {"TestCase", "parametrize", "run_tests"} - set(stay.split())
    assert all(name in report for name in stay.split())


@pytest.mark.parametrize(
    ("lines", "moves"),
    [
        (f"class A(TestCase):\n{SKIPPED}", True),
        (f"class A(Kept):\n{SKIPPED}make(A, globals())", True),
        (f"class A:\n{SKIPPED}class B(A, TestCase): ...", True),
        ("OpInfo(decorators=[onlyCUDA])\ndef test_a(): ...", True),
        (f"class A(Kept):\n{SKIPPED}", False),
        (f"class A(unittest.TestCase):\n{SKIPPED}", False),
        (f"class A(TestCase):\n{SKIPPED}    _precision = 1", False),
        (f"class A:\n{SKIPPED}class B(A, TestCase): ...\nclass C(A, Kept): ...", False),
        ("@onlyCUDA\nclass A(Kept): ...", False),
        ("class A(TestCase):\n    @onlyCUDA\n    def helper(self): ...", False),
        ("@onlyCUDA\ndef test_a(): ...", False),
        ("gpu = onlyCUDA\nclass A(Kept):\n    @gpu\n    def test_a(self): ...", False),
    ],
)
def test_a_skip_moves_only_where_devtest_would_read_it(migrate, lines, moves):
    assert ("onlyCUDA" in moved(migrate(UTILS + SKIP + TORCHS + lines)[0])) == moves


TEMPLATE = "    def test_a(self, device): ...\n"
PLAIN = "    def test_a(self): ...\n"
SUBCLASSING = "def wrap(cls):\n    class Sub(cls): ...\n    return Sub\n"
CLASS = f"class A(TestCase):\n{PLAIN}"
NESTED = "    def test_b(self):\n        def test_c(self): ...\n"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (f"@onlyCUDA\n{CLASS}", "@onlyCUDA turns A into a function. Put it on each test"),
        (f"from T.common_utils import slowTestIf as s\n@s(1)\n{CLASS}", "@s turns A"),
        ("from T.common_utils import NoTest\nif 0: TestCase = NoTest", "line 4 uses NoTest"),
        (f"def own(f):\n return wraps(f)(lambda: 0)\n@own\n{CLASS}", "@own turns A"),
        (f"def own(f):\n return f if isclass(f) else wraps(f)(g)\n@own\n{CLASS}", None),
        (CLASS + PLAIN, "line 5 defines test_a again"),
        (CLASS + CLASS, "line 5 defines A again"),
        (CLASS + NESTED, "line 6 defines test_c inside another test"),
        (f"{CLASS}{NESTED}        test_c(self)", None),
        (f"{CLASS}make(A, globals())\n{CLASS}", None),
    ],
)
def test_a_file_with_tests_that_torch_leaves_out_stays(migrate, lines, cause):
    after, report = migrate(UTILS + SKIP + lines)
    assert ("TestCase" in moved(after)) == (cause is None)
    assert cause is None or f"devtest would report tests that are now left out: {cause}" in report


@pytest.mark.parametrize(
    ("lines", "moves"),
    [
        (f"class B:\n{TEMPLATE}class A(B, TestCase): ...", False),
        (f"class B(TestCase):\n{PLAIN}class A(B): ...\nmake(B, globals())", False),
        (f"{SUBCLASSING}@wrap\nclass A(TestCase):\n{TEMPLATE}", False),
        (f"class B:\n{PLAIN}class A(B, TestCase): ...", True),
        (f"class B:\n{TEMPLATE}class A(B, TestCase):\n{TEMPLATE}", True),
        (f"def wrap(cls): return cls\n@wrap\nclass A(TestCase):\n{TEMPLATE}", True),
    ],
)
def test_the_generator_stays_where_devtests_would_make_more_tests(migrate, lines, moves):
    after, _ = migrate(f"{UTILS}{SKIP}{lines}\nmake(A, globals())")
    assert ("instantiate_device_type_tests" in moved(after)) == moves


OPERATORS = (
    f"{UTILS}from T.common_device_type import instantiate_device_type_tests, onlyCPU, ops\n"
    "from T.common_dtype import all_types\n"
    "from T.common_methods_invocations import UnaryUfuncInfo, %s\n"
)
BESIDE_OPERATORS = {"TestCase", "run_tests", "instantiate_device_type_tests", "onlyCPU"}
WITH_OPERATORS = {"ops", "parametrize", "all_types", "UnaryUfuncInfo"}


@pytest.mark.parametrize("database", ["op_db", "unary_ufuncs", "python_ref_db"])
def test_a_database_stays_with_its_parts_and_the_rest_moves(migrate, database):
    after, report = migrate(OPERATORS % database)
    assert moved(after) == BESIDE_OPERATORS
    assert ("To use it, pass --databases" in report) == (database != "python_ref_db")


def test_operators_of_the_files_own_move(migrate):
    assert moved(migrate(OPERATORS % "S")[0]) == BESIDE_OPERATORS | WITH_OPERATORS


def test_a_database_moves_on_request(migrate):
    after, report = migrate(OPERATORS % "op_db", "--databases")
    assert moved(after) == {*BESIDE_OPERATORS, *WITH_OPERATORS, "op_db"}
    assert "op_db is now devtest's, with other entries" in report


def test_a_database_that_a_helper_filters_keeps_the_decorator(migrate):
    after, *_ = migrate(
        "from helper import chosen\nfrom T.common_device_type import onlyCPU, ops",
        helper="from T.common_methods_invocations import op_db\nchosen = op_db[:5]",
    )
    assert moved(after) == {"onlyCPU"}


@pytest.mark.parametrize(
    "line",
    [
        "from T.common_modules import ModuleInfo, module_db, modules",
        "from T.common_optimizers import OptimizerInfo, optim_db, optims",
        "from T.common_fsdp import FSDPInitMode, FSDPTest, MLP",
        "from T.two_tensor import TwoTensor\nfrom T.optests import opcheck",
        "from T.two_tensor import TwoTensor\nexpected = '<class T.two_tensor.TwoTensor>'",
        "from T.inductor_utils import skipCUDAIf",
        "import T.distributed.fake_pg",
        "from T.distributed import fake_pg",
    ],
)
def test_imports_that_stay_as_they_are(migrate, line):
    after, _ = migrate(f"from T.common_utils import IS_CI\n{line}")
    assert after == f"from devtest import IS_CI\n{line}"


def test_a_template_keeps_its_decorators_for_a_generator_that_stays(migrate):
    _, template, report = migrate(
        "from template import A\nimport T.common_utils as u\n"
        "u.absent, u.instantiate_parametrized_tests(A)",
        template=UTILS + "class A(TestCase):\n @parametrize('n', [1])\n def test(self, n): ...",
    )
    assert moved(template) == {"TestCase", "run_tests"}
    assert "template.py:1: kept parametrize: torch must generate the tests" in report


def test_a_helper_function_that_calls_torchs_generator_keeps_the_decorators(migrate):
    after, *_ = migrate(
        f"{UTILS}from helper import expand",
        helper="import T.common_utils as u\nu.absent\n"
        "def expand(cls): u.instantiate_parametrized_tests(cls)",
    )
    assert moved(after) == {"TestCase", "run_tests"}


@pytest.mark.parametrize(
    "line", ["from pkg.base import Base", "from .base import Base", "from base import *"]
)
def test_classes_are_followed_through_other_files(migrate, line):
    base, other, _, report = migrate(
        pkg__base=f"{UTILS}class Base(TestCase): ...",
        other__base=f"{UTILS}class Base(TestCase): ...",
        pkg__test_it=f"{line}\n{TORCHS}class Both(Kept, Base): ...",
    )
    assert moved(other) - moved(base) == {"TestCase"}
    assert "base.py:1: kept TestCase: Both also derives from torch's QuantizationTestCase" in report


def test_a_file_that_never_names_the_framework_can_keep_a_name(migrate):
    _, base, _ = migrate(
        "import base\nclass A(base.Base):\n    def test(self): self.genSparseCSRTensor()",
        base=f"{UTILS}class Base(TestCase): ...",
    )
    assert "TestCase" not in moved(base)


def test_a_generator_that_a_helper_reexports_keeps_the_decorators(migrate):
    after, *_ = migrate(
        f"{UTILS}from helper import instantiate_parametrized_tests",
        helper="from T.common_utils import instantiate_parametrized_tests\nT.opinfo.core.OpInfo"
        "\nimport torch",
    )
    assert moved(after) == {"TestCase", "run_tests"}


@pytest.mark.parametrize("folder", [".", "site-packages"])
def test_a_helper_that_is_not_migrated_counts_as_torchs(tmp_path, command, folder, monkeypatch):
    helper = tmp_path / folder / "vendor.py"
    helper.parent.mkdir(exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    theirs = "from torch.testing._internal.common_utils import "
    helper.write_text(
        f"{theirs}TestCase, instantiate_parametrized_tests\nclass Base(TestCase): ..."
    )
    path = tmp_path / "test_it.py"
    path.write_text(
        f"{theirs}IS_CI, TestCase, parametrize\nclass A(Base, TestCase): ...\n"
        "from vendor import Base, instantiate_parametrized_tests"
    )
    assert "A also derives from torch's TestCase in vendor.py" in command(path).report
    assert moved(path.read_text()) == {"IS_CI"}
    assert not moved(helper.read_text())


@pytest.mark.parametrize(
    ("helper", "user"),
    [
        ("from T.common_utils import *\ndef own(): ...", "from helper import *\nown(%s)"),
        ("from T.common_utils import *", "from helper import %s"),
        ("from T import common_utils", "import helper\nhelper.common_utils.%s"),
    ],
)
def test_a_module_that_a_helper_reexports_is_kept_for_its_users(migrate, helper, user):
    assert "devtest" in migrate(user % "IS_CI", helper=helper)[1]
    _, after, report = migrate(user % "absent", helper=helper)
    assert after == helper
    assert "test_it.py takes absent through it" in report


def test_circular_imports_terminate(migrate):
    after, *_ = migrate(
        f"{UTILS}from a import A\nx = x.y\nclass B(A, x, TestCase): ...",
        a="from test_it import B\nfrom a import *\nclass A(B, A): ...",
    )
    assert "TestCase" in moved(after)


def test_a_part_of_torch_that_only_the_framework_loaded_is_imported(migrate):
    uses = "torch._functorch.config.patch(), dist.nn.all_reduce, torch.utils.mkldnn.x, torch.nn.x"
    head = "import torch.utils.mkldnn, torch.distributed as dist\n"
    after, _ = migrate(f"{head}from T.common_utils import IS_CI\n{uses}")
    added = "import torch._functorch.config\nimport torch.distributed.nn\n"
    assert after == f"{head}{added}from devtest import IS_CI\n{uses}"


def test_a_script_in_a_string_is_pointed_out(migrate):
    report = migrate("\nrun('from T.common_utils import IS_CI')")[-1]
    assert "test_it.py:2: a string imports torch's framework" in report
