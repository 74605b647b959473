from harness import devtest, write
from junitparser import JUnitXml

SUITE = r"""
EVERY_CHARACTER = "".join(map(chr, [*range(0x2100), *range(0xD7F0, 0xE010), 0xFFFE, 0xFFFF, 0x1F600]))

class Unprintable(Exception):
    def __str__(self): raise RuntimeError

@devtest.instantiate_parametrized_tests
class T(TestCase):
    def test_fail(self):
        import os
        os.write(1, bytes(range(256)) + b"\x1b[31m]]></system-out>")
        self.fail(EVERY_CHARACTER)
    def test_huge(self):
        print("a" + "x" * 30_000_000 + "z")
        raise ValueError("y" * 12_000_000)
    def test_skip(self): self.skipTest("<why> \x00 & \ud800")
    def test_unprintable(self): raise Unprintable
    def test_subtests(self):
        for i in range(3):
            with self.subTest(i=i): self.assertEqual(i, 0)
    @unittest.expectedFailure
    def test_xfail(self): self.fail()
    @unittest.expectedFailure
    def test_xpass(self): pass
    @devtest.parametrize("word", ['"<é&>'])
    def test_pass(self, word): pass

class U(TestCase):
    @classmethod
    def setUpClass(cls): raise OSError("no disk")
    def test_blocked(self): pass
"""  # noqa: E501


def test_a_parser_reads_every_outcome_whatever_the_text(tmp_path):
    write(tmp_path, SUITE)
    done = devtest(tmp_path, "run", "--junit", "out/report.xml", PYTHONIOENCODING="ascii")
    assert done.stderr.endswith(
        "FAILED (failures=3, errors=3, skipped=1, expected failures=1, unexpected successes=1)\n"
    )
    report = tmp_path / "out" / "report.xml"
    assert report.stat().st_size < 4 * 2**20
    [suite] = JUnitXml.fromfile(str(report))
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (10, 3, 3, 3)
    cases = {case.name: case for case in suite}
    kinds = {name: [type(r).__name__ for r in case.result] for name, case in cases.items()}
    assert kinds == {
        'test_pass_word_"<é&>': [],
        **{name: ["Failure"] for name in ("test_fail", "test_subtests", "test_xpass")},
        **{name: ["Error"] for name in ("test_huge", "test_unprintable", "setUpClass")},
        **{name: ["Skipped"] for name in ("test_skip", "test_xfail", "test_blocked")},
    }
    assert cases["test_skip"].result[0].message == r"<why> \x00 & \ud800"
    assert cases["test_fail"].system_out.endswith("]]></system-out>")
    assert cases["test_huge"].system_out.endswith("xz\n")
    assert all(f"(i={i})" in cases["test_subtests"].result[0].text for i in (1, 2))
    assert cases["test_blocked"].classname == "test_it.U"
