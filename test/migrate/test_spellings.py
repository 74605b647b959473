"""Each way to write an import, and what becomes of it."""

import ast

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

REWRITTEN = {
    "from T.common_utils import TestCase as Base, run_tests  # why\n": (
        "from devtest import TestCase as Base, run_tests  # why\n"
    ),
    "from T.opinfo.core import (  # a\n  OpInfo ,  # b\n\n  # c\n  SampleInput )": (
        "from devtest import (  # a\n  OpInfo ,  # b\n\n  # c\n  SampleInput )"
    ),
    "from \\\n torch . testing\\\n._internal .common_cuda \\\n import TEST_CUDA\n": (
        "from \\\n devtest \\\n import TEST_CUDA\n"
    ),
    "from T.common_utils import*\nTestCase, len\n": "from devtest import*\nTestCase, len\n",
    "import os, T.common_utils as cu, sys\ncu.IS_CI\n": "import os, devtest as cu, sys\ncu.IS_CI\n",
    "from T import common_utils  # why\ncommon_utils.IS_CI\n": (
        "import devtest as common_utils  # why\ncommon_utils.IS_CI\n"
    ),
    "from T.opinfo import core as c\nc.OpInfo\n": "import devtest as c\nc.OpInfo\n",
    "from T import (\n    common_cuda,  # a\n    jit_utils,  # b\n    common_utils as u,\n)\n": (
        "import devtest as common_cuda  # a\nimport devtest as u\n"
        "from T import (\n    jit_utils,  # b\n)\n"
    ),
    "from T import common_utils as u\nhasattr(u, 'IS_CI')\n": (
        "import devtest as u\nhasattr(u, 'IS_CI')\n"
    ),
    # Attribute chains
    "import T.common_utils\nT.common_utils.TestCase.run\n": (
        "import devtest\ndevtest.TestCase.run\n"
    ),
    "import T.common_utils\ntorch.ones(T.common_utils.SEED)\n": (
        "import torch\nimport devtest\ntorch.ones(devtest.SEED)\n"
    ),
    "import torch.nn\nimport T.common_utils\ntorch.ones(T.common_utils.SEED)\n": (
        "import torch.nn\nimport devtest\ntorch.ones(devtest.SEED)\n"
    ),
    "import torch as t\nfrom T.common_utils import IS_CI\nt.testing._internal.common_utils.SEED": (
        "import torch as t\nimport devtest\nfrom devtest import IS_CI\ndevtest.SEED"
    ),
    "import T.common_utils\nf'é{T.common_utils.SEED}'\n": "import devtest\nf'é{devtest.SEED}'\n",
    "from T import opinfo\nopinfo.core.OpInfo\n": (
        "import devtest\nimport devtest as opinfo\ndevtest.OpInfo\n"
    ),
    # Places
    "def f():\n\ttry:\n\t\tfrom T.common_utils import IS_CI, absent  # noqa\n\tfinally: pass\n": (
        "def f():\n\ttry:\n\t\tfrom devtest import IS_CI  # noqa\n"
        "\t\tfrom T.common_utils import absent  # noqa\n\tfinally: pass\n"
    ),
    "if 'é': from T.common_utils import absent, IS_CI\n": (
        "if 'é': from devtest import IS_CI; from T.common_utils import absent\n"
    ),
    "if 1: \\\n  from T.common_utils import absent, IS_CI\n": (
        "if 1: \\\n  from devtest import IS_CI; from T.common_utils import absent\n"
    ),
    "from T.common_utils import IS_CI, absent; from T.common_cuda import TEST_CUDA;": (
        "from devtest import IS_CI; from T.common_utils import absent; "
        "from devtest import TEST_CUDA;"
    ),
    "from T.common_utils import (  # a\n  # b\n  IS_CI,  # c\n  absent  # d\n  # e\n)\n": (
        "from devtest import (  # a\n  # b\n  IS_CI,  # c\n)\n"
        "from T.common_utils import (  # a\n  absent,  # d\n  # e\n)\n"
    ),
    "from T import common_utils as u\nif u.SEED is None: u.SEED = 1234\n": (
        "import devtest as u\nif u.SEED is None: u.SEED = 1234\n"
    ),
}


@pytest.mark.parametrize("before", REWRITTEN)
def test_a_spelling(migrate, before):
    assert migrate(before)[0] == REWRITTEN[before]


@pytest.mark.parametrize(
    "source",
    [
        '"""from T.common_utils import TestCase"""\n# from T.common_utils import TestCase\n',
        "from my.T.common_utils import TestCase\nfrom .T.common_utils import run_tests\n",
        "from T.common_utils_more import TestCase\n",
        "from T.inductor_utils import skipCUDAIf\nfrom T.common_mkldnn import tf32_on\n",
        "from T.opinfo.definitions.fft import op_db\n",
        "from T.common_distributed import DeviceType\n",
    ],
)
def test_what_only_looks_the_same_is_left(migrate, source):
    assert migrate(source)[0] == source


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "cookie", "letter"),
    [
        ("utf-8", "", "\U0001f600\u2028\x85"),
        ("utf-8-sig", "", "é"),
        ("latin-1", "# coding: latin-1\n", "é\x85"),
        ("shift_jis", "#!/bin/python\n# -*- coding: shift_jis -*-\n", "表"),
    ],
)
def test_every_other_byte_stays(tmp_path, command, encoding, cookie, letter, newline):
    def file(first, second):
        text = f"{cookie}\f\nx = '{letter}\f'; {first}\nif x:\n\t{second} \t\n\n# {letter}"
        return text.replace("\n", newline).encode(encoding)

    theirs, ours = "from torch.testing._internal.common_utils import", "from devtest import"
    path = tmp_path / "a.py"
    path.write_bytes(file(f"{theirs} SEED", f"{theirs} IS_CI, absent"))
    assert command(path).status == 0
    assert path.read_bytes() == file(f"{ours} SEED", f"{ours} IS_CI\n\t{theirs} absent")


NAMES = {"IS_CI": True, "SEED": True, "TEST_CUDA": True, "absent": False, "to_gpu": False}
GAPS = st.sampled_from(["", " ", "\n", "\n\t", " \\\n", "  # {}, (é)\n  ", "\n # {} \\\n", "\r\n"])
PLACES = ["%s", "%s  # end\nx = 1\n", "if x:\n    %s\n", "if x: %s; y = 'é'\n", "y = 'é'; %s\n"]


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.data())
def test_a_split_import_binds_the_same_and_keeps_its_comments(migrate, data):
    names = data.draw(st.lists(st.sampled_from(list(NAMES)), min_size=1, unique=True))
    words = [word for name in names for word in (name, " as ", f"my_{name}", ",")]
    body = "".join(data.draw(GAPS).format(f"note{n:02}") + word for n, word in enumerate(words))
    before = data.draw(st.sampled_from(PLACES)) % f"from T.common_utils import ({body})"
    after = migrate(before)[0]

    def statements(text):
        nodes = list(ast.walk(ast.parse(text)))
        imports = [n for n in nodes if isinstance(n, ast.ImportFrom)]
        bound = {(n.module, a.name, a.asname) for n in imports for a in n.names}
        return bound, len(ast.parse(text).body) - sum(n in nodes[0].body for n in imports)

    expected = {("devtest" if NAMES[n] else "T.common_utils", n, f"my_{n}") for n in names}
    assert statements(after) == (expected, statements(before)[1])
    assert all(f"note{n:02}" in after for n in range(len(words)) if f"note{n:02}" in before)
