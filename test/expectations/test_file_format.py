"""Reading expectations files as people write them, and updating them."""

import tomllib

import pytest
from harness import devtest, write

SOUND = """\
device = "cpu"

[[skip]]
test = "test_raises"
reason = '''
[[skip]]
# not a comment'''

[[xfail]]  # A comment.
"""


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ('test = "a"', "FILE:9: this [[xfail]] has no reason"),
        ('reason = "r"', "FILE:9: this [[xfail]] would hold for every test"),
        ('reason = "r"\ntets = "a"', "FILE:11: `tets` is not a key here. Did you mean 'test'?"),
        ('Reason = "r"', "FILE:10: `Reason` is not a key here. Did you mean 'reason'?"),
        ('reason = ""', "FILE:10: `reason` must be a string that is not empty"),
        ('dtype = ["half", "flaot32"]', "FILE:10: `dtype` names 'flaot32', no dtype. Did you"),
        ('error = "a("', "FILE:10: `error` is not a regular expression"),
        (r"error = '(\w+\s?)+:'", r"FILE:10: `error` repeats a repeat in (\w+\s?)+,"),
        ("error = '(?:.*)*x'", "FILE:10: `error` repeats a repeat"),
        (r"error = '(\w+\.)+Error (\d+, )*\(a+\)+x'", "FILE:9: this [[xfail]] has no reason"),
        ("sample = " + "9" * 5000, "FILE: it has a number with thousands of digits"),
        ('op = "a"\nreason = "r"\n[[tolerance]]\natol = ' + "9" * 400, "`atol` must be a finite"),
        ("a." * 900 + "a = 1", "nested too deep"),
        ("sample = true", "FILE:10: `sample` must be a whole number"),
        ("op = []", "FILE:10: `op` must not be an empty list"),
        ("atol = 1", "FILE:10: `atol` is not a key here"),
        ('test = "a.py::T"', "FILE:10: `test` must be Class.test"),
        ('also_runs = "cuda"', "FILE:10: `also_runs` belongs at the top"),
        (
            'op = "a"\nreason = "r"\n[[tolerance]]\natol = "1e-3"',
            "FILE:13: `atol` must be a finite",
        ),
        ('op = "a"\nreason = "r"\n[[skips]]', "FILE:12: `skips` is not a key here. Did you"),
        ('op = "a"\nreason = "r"\n[tolerance]', "FILE:12: `tolerance` must be a list of tables"),
        ("test = a", "FILE:10: this is not TOML"),
        ("test = " + "[" * 100_000, "nested too deep"),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_entry_is_refused_with_its_line(expect, rest, complaint):
    run = expect(SOUND + rest)
    assert run.status == 2 and complaint in run.printed


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"# Hello\nversion = 2", "FILE:2: version 2 is unknown"),
        (b'[[skip]]\ntest = "a"\nreason = "r"', "FILE:1: this [[skip]] has no device"),
        (b"version = 0x" + b"f" * 5000, "FILE:1: version a number with thousands of digits"),
        (b"\n# caf\xe9", "FILE:2: this is not UTF-8"),
        (b'device = "cdua"', "FILE:1: `device` names 'cdua'. Did you mean 'cuda'?"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_malformed_file_is_refused(expect, text, complaint):
    run = expect(text)
    assert run.status == 2 and complaint in run.printed


def test_a_file_as_windows_saves_it(expect):
    text = '\ufeffdevice = " CPU"\r\n\r\n[[skip]]\r\ntest = "test_raises "\r\nreason = "r"\r\n'
    assert expect(text, "T.test_raises").printed.endswith("OK (skipped=2)\n")


BEFORE = """\
# Owned by the kernels team.
device = "cpu"

# Fixed in the next driver.
[[xfail]]
test = "TCPU.test_fine_cpu"  # See the ticket.
reason = "Wrong # of bits"

[[xfail]]
test = "test_op"
reason = "Sign errors"

# About the next entry.
[[skip]]
test   = 'test_parts'    # Aligned by hand.
reason = "Slow"

[[skip]]
file = "test_it.py"
test = "test_gone"
reason = "Renamed"

[[skip]]
test = "test_elsewhere"
reason = "In another file"
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_update_makes_the_next_run_green_and_keeps_comments(expect, newline):
    first = expect(BEFORE.replace("\n", newline), "--update-expectations")
    assert "FILE: 4 added, 2 removed, 1 narrowed." in first.printed
    assert "with no device or with a UsageError (1)" in first.printed
    after = first.file.read_bytes().decode()
    assert after.count("\n") == after.count(newline)
    for line in BEFORE.splitlines():
        if "#" in line and "bits" not in line:
            assert line[line.index("#") :] in after
    assert "test   = 'test_parts'    # Aligned" in after and "test_elsewhere" in after
    assert "test_gone" not in after and "test_fine" not in after
    narrowed, added = tomllib.loads(after)["xfail"][:2]
    assert narrowed["unless"] == ["TCPU.test_op_abs_cpu_float32"]
    assert (added["file"], added["error"]) == ("test_it.py", "^AssertionError:")

    second = expect(after, "-k 'not misused' --update-expectations")
    assert second.status == 0 and second.file.read_bytes().decode() == after


def test_an_update_starts_a_file_and_skips_what_kills(tmp_path):
    source = r"""
        import os
        class T(TestCase):
            def test_dies(self, device): os.abort()
            @devtest.parametrize("word", ['"a\\b'])
            def test_odd(self, device, word): raise OSError("\x7f\x00\ud800'''é")
        devtest.instantiate_device_type_tests(T, globals())
    """
    write(tmp_path, source)
    flags = ("run", "--expectations", "new.toml")
    assert devtest(tmp_path, *flags).returncode == 2
    assert devtest(tmp_path, *flags, "--update-expectations").returncode == 1
    assert devtest(tmp_path, *flags).stderr.endswith("OK (skipped=1, expected failures=1)\n")
    assert tomllib.loads((tmp_path / "new.toml").read_text("utf-8"))["version"] == 1


@pytest.mark.slow
def test_an_update_tells_files_of_one_name_apart_and_follows_imports(tmp_path):
    source = """
        import pytest
        class T(TestCase):
            @pytest.mark.parametrize("n", [0.5, 2])
            def test(self, device, n): self.assertEqual(n, {})
        devtest.instantiate_device_type_tests(T, globals())
    """
    for folder, value in (("a", 0.5), ("b", 2)):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder, source.format(value))
    write(tmp_path, "class U(TestCase):\n device = 'cpu'\n def test(self): 1 / 0", "common.py")
    write(tmp_path, "from common import U")
    flags = ("run", "--expectations", "new.toml")
    devtest(tmp_path, *flags, "--update-expectations")
    assert devtest(tmp_path, *flags, "a", "--update-expectations").returncode == 0
    assert devtest(tmp_path, *flags).stderr.endswith("OK (expected failures=3)\n")


def test_an_update_names_only_the_test_that_failed(tmp_path):
    source = r"""
        import os
        class T(TestCase):
            @devtest.parametrize("word", ["*", "a", r"aten::\*", r"\a"])
            def test(self, device, word):
                if {} and "*" in word: os.abort() if word == "*" else 1 / 0
        devtest.instantiate_device_type_tests(T, globals())
    """
    (tmp_path / "sub").mkdir()
    write(tmp_path, source.format(True))
    write(tmp_path / "sub", source.format(False))
    flags = ("run", "--expectations", "new.toml")
    devtest(tmp_path, *flags, "--update-expectations")
    done = devtest(tmp_path, *flags)
    assert "Ran 8 tests" in done.stderr
    assert done.stderr.endswith("OK (skipped=1, expected failures=1)\n")


STARRED = """
class T(TestCase):
    @devtest.parametrize("word", ["*", "a"])
    def test(self, device, word): self.assertEqual(word, "*")
devtest.instantiate_device_type_tests(T, globals())
"""


def test_an_update_narrows_by_the_exact_name_and_keeps_a_byte_order_mark(expect):
    text = '\ufeffdevice = "cpu"\n[[xfail]]\ntest = "TCPU.test_word_*_cpu"\nreason = "r"\n'
    after = expect(text, "--update-expectations", STARRED).file.read_bytes()
    assert after.startswith("\ufeff".encode())
    assert expect(after, "", STARRED).printed.endswith("OK (expected failures=1)\n")


def test_an_update_removes_nothing_from_a_file_that_was_edited_meanwhile(expect):
    source = """
        class T(TestCase):
            def test(self, device):
                path = devtest._base.settings.run_config().expectations
                with open(path) as file: text = file.read()
                mine = '[[xfail]]\\ntest = "mine"\\nreason = "r"\\n'
                with open(path, "w") as file: file.write(text.replace("[[", mine + "[["))
        import devtest._base.settings
        devtest.instantiate_device_type_tests(T, globals())
    """
    text = 'device = "cpu"\n[[xfail]]\ntest = "test"\nreason = "r"\n'
    run = expect(text, "--update-expectations", source)
    assert "changed during the run" in run.printed and '"mine"' in run.file.read_text()


def test_an_update_skips_a_test_that_passes_against_its_own_decorator(expect):
    source = """
    class T(TestCase):
        @unittest.expectedFailure
        def test(self, device): pass
    devtest.instantiate_device_type_tests(T, globals())
    """
    first = expect('device = "cpu"', "--update-expectations", source)
    assert first.outcomes == {"TCPU.test_cpu": "unexpected_success"}
    assert expect(first.file.read_text(), source=source).outcomes == {"TCPU.test_cpu": "skipped"}
