"""A test's name means the same case in every process."""

import pytest
from harness import devtest, python, run, slow, write

SOURCE = """
import os
CASES = {{(name, dtype) for name in "abcdef" for dtype in (torch.half, None)}}
@devtest.instantiate_parametrized_tests
class T(TestCase):
    @devtest.parametrize("case", {cases})
    def test(self, case): print(self.id(), case)
"""
# The same cases, in an order that differs between shards and between xdist's workers.
REORDERED = (
    """sorted(CASES, key=str, reverse="1" in os.getenv("PYTEST_XDIST_WORKER", os.getenv("N")))"""
)


def test_a_set_has_one_order(tmp_path):
    path = write(tmp_path, SOURCE.format(cases="CASES"))
    first, second = (python(tmp_path, path, PYTHONHASHSEED=seed).stdout for seed in "12")
    assert first == second and first.count("\n") == 12


def test_a_set_of_numbers_keeps_the_order_that_torch_names_it_by():
    shapes, seen = {(3, 1), (2,), (10, 4), ()}, []
    run(SOURCE.format(cases="shapes").replace("print(self.id(), ", "seen.append("), **locals())
    assert seen == list(shapes)


def test_values_that_refuse_to_be_inspected(tmp_path):
    write(tmp_path, SOURCE.format(cases="[torch.nn.UninitializedParameter(), ()]"))
    assert devtest(tmp_path, "run").returncode == 0


def test_a_set_that_cannot_be_put_in_order_is_an_error():
    [text] = run(SOURCE.format(cases="{object(), object()}")).texts.values()
    assert "Pass a list" in text


@pytest.mark.slow
@pytest.mark.parametrize(("cases", "status"), [(REORDERED, 1), slow("[(os.getpid(),), ()]", 0)])
def test_processes_compare_their_orders(tmp_path, cases, status):
    path = write(tmp_path, SOURCE.format(cases=cases))
    for n in "12":
        python(tmp_path, path, "--shard", f"{n}/2", "--events", f"{n}.jsonl", N=n)
    merged = devtest(tmp_path, "report", "1.jsonl", "2.jsonl")
    shared = python(tmp_path, "-m", "pytest", "-n", "2", N="")
    for done in (merged, shared):
        assert done.returncode == status
        assert ("have different orders" in done.stdout + done.stderr) == bool(status)
