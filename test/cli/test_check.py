import re
import shlex

import pytest
from harness import devtest

OPERATORS = """
import os
import numpy as np, torch
from devtest import OpInfo, SampleInput, make_tensor

def samples(op, device, dtype, requires_grad):
    yield SampleInput(make_tensor(5, device=device, dtype=dtype, requires_grad=requires_grad))

def entry(name, op, *dtypes):
    return OpInfo(name, np.negative, op=op, dtypes=dtypes, sample_inputs_func=samples)

OPS = [
    entry("right", torch.neg, torch.float32, torch.int8),
    entry("wrong", lambda x: x if x.dtype is torch.int8 else -x, torch.float32, torch.int8),
    entry("deadly", lambda x: os.abort(), torch.float32),
]
NUMBER = 3
"""
TABLE = """\
cpu     i8    f32
------  ----  ----
deadly  .     FAIL
right   ok    ok
wrong   FAIL  ok
------  ----  ----
cpu     i8    f32
ok      1     2
FAIL    1     1
"""


def test_a_users_operators_end_in_a_table_and_a_failure_reruns(tmp_path):
    (tmp_path / "mine.py").write_text(OPERATORS)
    done = devtest(tmp_path, "check", "mine:OPS", "TestOps.test_samples", "--device", "cpu")
    assert done.returncode == 1 and TABLE in done.stdout
    rerun = re.search(
        "Rerun: devtest (.*)", done.events.text("TestOpsCPU.test_samples_wrong_cpu_int8")
    )
    again = devtest(tmp_path, *shlex.split(rerun[1]))
    assert list(again.events.outcomes.values()) == ["failed"]


def test_the_database_on_sim(tmp_path):
    command = "check --device sim --op asinh --dtype float32 -k samples"
    done = devtest(tmp_path, *shlex.split(command))
    assert done.returncode == 0 and re.search(r"sim +f32\n.*\nasinh +ok\n", done.stdout)


@pytest.mark.parametrize(
    ("word", "complaint"),
    [
        ("mine:OPZ", "Did you mean 'OPS'?"),
        ("mine.py:NUMBER", "must be an OpInfo"),
        ("yours:OPS", "no module or file 'yours'"),
        ("add", "use --op"),
    ],
)
def test_a_bad_list_is_a_bad_option(tmp_path, word, complaint):
    (tmp_path / "mine.py").write_text(OPERATORS)
    done = devtest(tmp_path, "check", word)
    assert done.returncode == 2 and complaint in done.stderr
