import codecs
import importlib.util
import itertools
import os
import py_compile
import random
import sys
import textwrap
import unittest

import harness
import pytest

import devtest

HEADER = "import devtest\nclass T(devtest.TestCase):\n"
FRAGMENTS = [
    *("'", '"', "'''", '"""', "\\", "\\n", "\n", "\r", "\r\n", "\t", " ", "#", "{", "a", "é", "漢"),
    *("\0", "\f", "\x1a", "\x1b", "[0m", "\x85", "\u2028", "\ufeff", "\ud800", "\udc00", "😀"),
    "\nException raised from",
]
numbers = itertools.count()


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(8))) for _ in range(count)]


class Suite:
    """A test file that can be run, with or without accepting, in this process."""

    def __init__(self, folder, monkeypatch):
        self.path, self.expect = folder / "suite.py", folder / "expect"
        self._monkeypatch = monkeypatch

    def write(self, methods, encoding="utf-8", newline="\n", header=HEADER):
        source = header + textwrap.indent(textwrap.dedent(methods), "    ")
        self.original = source.replace("\n", newline).encode(encoding)
        self.path.write_bytes(self.original)

    def load(self, **names):
        spec = importlib.util.spec_from_file_location(f"expecting{next(numbers)}", self.path)
        module = importlib.util.module_from_spec(spec)
        self._monkeypatch.setitem(sys.modules, spec.name, module)
        vars(module).update(names)
        exec(compile(self.path.read_bytes(), str(self.path), "exec"), vars(module))
        return unittest.TestLoader().loadTestsFromModule(module)

    def run(self, accept="", tests=None, **names):
        self._monkeypatch.setenv("EXPECTTEST_ACCEPT", accept)
        self.outcomes = harness.Outcomes()
        (tests or self.load(**names)).run(self.outcomes)
        self.text = "".join(self.outcomes.texts.values())
        return set(self.outcomes.kinds.values())

    def accepts(self, **names):
        assert self.run("1", **names) == {"pass"}, self.text
        assert self.run(**names) == {"pass"}, self.text

    def refuses(self, cause, **names):
        assert "error" in self.run("1", **names)
        assert "UsageError: Cannot accept" in self.text and cause in self.text
        assert self.path.read_bytes() == self.original


@pytest.fixture
def suite(tmp_path, monkeypatch):
    return Suite(tmp_path, monkeypatch)


def test_inline_leaves_out_what_it_is_told_to():
    case = devtest.TestCase()
    case.assertExpectedInline([1, 2], "[1, 2]")
    case.assertExpectedInline("\x1b[31mred\x1b[0m", "red")
    case.assertExpectedInline("bad\nException raised from f at a.cpp:1", "bad")
    case.assertExpectedInline("a\n  # one", "# two\na", ignore_comments=True)
    case.assertExpectedInline("a\n \nb", "a\nb\n", ignore_empty_lines=True)
    case.substituteExpected("0x7f", "ADDRESS")
    case.assertExpectedInline("at 0x7f", "at ADDRESS")
    for actual in ("a\n# one", "a\n", "a "):
        with pytest.raises(AssertionError, match="EXPECTTEST_ACCEPT=1"):
            case.assertExpectedInline(actual, "a")


def test_a_mismatch_shows_invisible_differences_however_long_the_text():
    body = "line\n" * 1000
    with pytest.raises(AssertionError, match=r"\n-end\n\+'end\\r'\n"):
        devtest.TestCase().assertExpectedInline(body + "end\r", body + "end")


def test_raises_inline():
    case = devtest.TestCase()
    case.assertExpectedRaisesInline(KeyError, {}.pop, "'k'", "k")
    with pytest.raises(AssertionError, match="Did not raise"):
        case.assertExpectedRaisesInline(KeyError, dict, "")
    with pytest.raises(KeyError):
        case.assertExpectedRaisesInline(ValueError, {}.pop, "'k'", "k")


SHAPES = [
    'self.assertExpectedInline(TEXT, """old""")',
    "self.assertExpectedInline(TEXT, 'old')",
    "self.assertExpectedInline(TEXT, r'''old''')",
    'self.assertExpectedInline(TEXT, u"o" "ld")',
    'self.assertExpectedInline(TEXT + """é"""[:0], """""")  # """é"""',
    'self.assertExpectedInline(expect="old", actual=TEXT)',
    'self.assertExpectedInline(TEXT, "old", ignore_comments=True, ignore_empty_lines=True)',
    '(self\n.assertExpectedInline(\nTEXT,\n"""\\\nold\n""",\n))',
    "self.assertExpectedInline(TEXT, 'old'); self.assertExpectedInline(TEXT * 2, 'old')",
    "(lambda: self.assertExpectedInline(TEXT, 'old'))()",
    "devtest.TestCase.assertExpectedInline(self, TEXT, 'old')",
    "self.assertExpectedRaisesInline(ValueError, self.throw, '', '', TEXT)",
    "self.check(TEXT, '')",
]
HELPERS = """
def throw(self, *parts):
    raise ValueError("".join(parts))
def check(self, text, wanted, note=""):
    self.assertExpectedInline(text, wanted, skip=1)
"""


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r\n"), ("latin-1", "\n")],
)
def test_any_text_in_any_call_is_accepted(suite, encoding, newline):
    outputs = texts(encoding + newline, 4 * len(SHAPES))
    methods = "".join(
        f"def test_{i}(self):\n    {shape.replace('TEXT', f'outputs[{i}]')}\n"
        for i, shape in zip(range(len(outputs)), itertools.cycle(SHAPES))
    )
    cookie = "# coding: latin-1\n" if encoding == "latin-1" else ""
    suite.write(HELPERS + methods, encoding, newline, cookie + HEADER)
    suite.accepts(outputs=outputs)
    data = suite.path.read_bytes()
    assert data.count(b"\n") == data.count(newline.encode())
    assert data.startswith(codecs.BOM_UTF8) == (encoding == "utf-8-sig")
    assert suite.run(outputs=["other" + text for text in outputs]) == {"fail"}


def test_only_the_literal_changes(suite):
    suite.write('def test(self): \f\n\tself.assertExpectedInline( \'é\\nb"\' , "" )  # é\r\n#')
    suite.path.chmod(0o750)
    mode = suite.path.stat().st_mode
    suite.accepts()
    literal = '"""\\\r\né\r\nb\\""""'.encode()
    assert suite.path.read_bytes() == suite.original.replace(b'""', literal)
    assert suite.path.stat().st_mode == mode
    assert os.listdir(suite.path.parent) == ["suite.py"]


def test_a_raw_literal_stays_raw(suite):
    suite.write("def test(self): self.assertExpectedInline(text, r'')")
    suite.accepts(text="a\\b")
    assert "r'''a\\b'''" in suite.path.read_text()


@pytest.mark.parametrize("value", ["0", "", "false"])
def test_accepting_can_be_switched_off(suite, value):
    suite.write("def test(self): self.assertExpectedInline('new', 'old')")
    assert suite.run(value) == {"fail"}
    assert suite.path.read_bytes() == suite.original


@pytest.mark.parametrize("expectation", ["old", "f'{old}'", "'o' + 'ld'", "'old'.strip()"])
def test_only_a_literal_is_rewritten(suite, expectation):
    suite.write(f"def test(self): self.assertExpectedInline('old'.upper(), {expectation})")
    suite.refuses("not a plain string literal", old="old")


def test_an_input_is_not_taken_for_the_expectation(suite):
    suite.write("""
        def check(self, given, wanted): self.assertExpectedInline(given.upper(), wanted, skip=1)
        def test(self): self.check("old", old)
    """)
    suite.refuses("several arguments", old="old")


SHARED_CALL = """
    def check(self, text): self.assertExpectedInline(text, 'old')
    def test_a(self): self.check(outputs[0])
    def test_b(self): self.check(outputs[1])
    def test_c(self): self.check(outputs[0])
"""


def test_one_call_may_be_reached_often_with_one_output(suite):
    suite.write(SHARED_CALL)
    suite.accepts(outputs=["a\nb", "a\nb"])


@pytest.mark.parametrize("outputs", [["x", "y"], ["old", "y"], ["x", "old"]])
def test_one_call_cannot_accept_two_outputs(suite, outputs):
    suite.write(SHARED_CALL)
    suite.refuses("different outputs", outputs=outputs)


def test_a_file_that_changed_since_import_is_left_alone(suite):
    method = "def test_{0}(self):\n    self.assertExpectedInline('{0}', '')\n".format
    suite.write(method("b"))
    stale = suite.load()
    suite.write(method("a") + method("b"))
    suite.refuses("not where it was", tests=stale)


def test_a_file_that_changes_between_edits_keeps_the_change(suite):
    suite.write("""
        def test(self):
            self.assertExpectedInline('a', '')
            with open(__file__, 'a') as file: file.write('# mine')
            self.assertExpectedInline('b', '')
    """)
    assert suite.run("1") == {"error"} and "something else changed" in suite.text
    assert suite.path.read_text().endswith("# mine")


def test_accepting_under_pytest(tmp_path):
    path = harness.write(
        tmp_path,
        """
        class T(TestCase):
            @devtest.parametrize("n", [1, 2])
            def test(self, n):
                assert self.assertExpectedInline("é\\n'", '') is None
                self.assertExpected(str(n))
        devtest.instantiate_parametrized_tests(T)
        """,
    )
    accepted = harness.python(tmp_path, "-m", "pytest", path, EXPECTTEST_ACCEPT="1")
    assert "2 passed" in accepted.stdout, accepted.stdout
    assert (tmp_path / "expect" / "T.test_n_2.expect").read_text() == "2"
    assert harness.python(tmp_path, path).returncode == 0


def test_workers_cannot_accept_two_outputs_at_one_place(tmp_path):
    source = """
        class T(TestCase):
            def test_both_new(self, device): self.assertExpectedInline(device, 'old')
            def test_one_new(self, device): self.assertExpectedInline(device, "cpu")
            def test_same(self, device): self.assertExpectedInline("b", '''a''')
        devtest.instantiate_device_type_tests(T, globals())
    """
    path = harness.write(tmp_path, source)
    before = path.read_text()
    variables = {"EXPECTTEST_ACCEPT": "1", "PYTHONDONTWRITEBYTECODE": ""}
    done = harness.devtest(tmp_path, "run", "--device", "cpu,sim", **variables)
    errors = sorted(name for name, outcome in done.events.outcomes.items() if outcome != "passed")
    assert [name.split(".")[1] for name in errors] == ["test_both_new_sim", "test_one_new_sim"]
    assert all("different outputs" in done.events.text(name) for name in errors)
    assert path.read_text() == before.replace("'''a'''", "'''b'''")


def test_accepting_leaves_no_bytecode_of_the_old_literal(suite):
    suite.write("def test(self): self.assertExpectedInline('new', '''old''')")
    compiled = py_compile.compile(suite.path)
    suite.accepts()
    assert not os.path.exists(compiled)


def test_a_missing_file_says_how_to_accept(suite):
    suite.write("def test(self): self.assertExpected('out', 'part')")
    assert suite.run() == {"fail"}
    assert "T.test-part.expect" in suite.text and "EXPECTTEST_ACCEPT=1" in suite.text
    assert not suite.expect.exists()


def test_any_text_is_accepted_into_a_file(suite):
    suite.write("def test(self): [self.assertExpected(s, f'{i}') for i, s in enumerate(outputs)]")
    suite.accepts(outputs=[*texts(0, 200), "\ufeffa"])


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbf\xc3\xa9\nb\n", b"\xc3\xa9\r\nb\r\n"])
def test_a_file_saved_on_windows_means_the_same(suite, saved):
    suite.write("def test(self): self.assertExpected(text)")
    suite.expect.mkdir()
    (suite.expect / "T.test.expect").write_bytes(saved)
    suite.accepts(text="é\nb\n")
    assert (suite.expect / "T.test.expect").read_bytes() == saved
    assert suite.run(text="é\nb") == suite.run(text="é\rb\n") == {"fail"}


def test_a_file_in_another_encoding_is_named(suite):
    suite.write("def test(self): self.assertExpected('é')")
    suite.expect.mkdir()
    (suite.expect / "T.test.expect").write_text("é", encoding="utf-16")
    assert suite.run() == {"fail"} and "T.test.expect is not UTF-8" in suite.text
    suite.accepts()


def test_every_name_gets_its_own_file_inside_the_folder(suite):
    names = ["/../../up", "%2F../../up", "a\\b", "a:b", "é" * 300, "é" * 301]
    suite.write("def test(self): [self.assertExpected(name, name) for name in names]")
    suite.accepts(names=names)
    assert len([path for path in suite.expect.iterdir() if path.is_file()]) == len(names)


def test_one_file_cannot_accept_two_outputs(suite):
    suite.write("def test(self): self.assertExpected('a'); self.assertExpected('b')")
    suite.refuses("subname")
    assert not any(suite.expect.iterdir())


def test_raises_and_mangled_names_in_files(suite):
    suite.write("""
        def test(self):
            self.assertExpectedRaises(KeyError, {}.pop, "k", subname="key")
            self.assertExpectedStripMangled("x : __torch__.___torch_mangle_3.M = f()")
    """)
    suite.accepts()
    saved = {path.name: path.read_text() for path in suite.expect.iterdir()}
    assert saved == {"T.test-key.expect": "'k'", "T.test.expect": "x :  = f()"}


def test_expected_needs_a_string_and_a_file():
    outcomes = harness.run("""
        class T(TestCase):
            def test_number(self): self.assertExpected(1)
            def test_text(self): self.assertExpected("1")
    """)
    assert "TypeError: assertExpected is strings only" in outcomes.texts["T.test_number"]
    assert "not defined in a file" in outcomes.texts["T.test_text"]
