"""A grammar of small test projects, each of which comes with and without one planted failure.

A project is a few files in folders. Each file has some classes, and each class a base, a way to be
instantiated, wrappers, marks and fixtures. A plant changes one class so that a test fails, or is
lost, in a way that a runner could overlook.
"""

import dataclasses
import random
import textwrap

HELPERS = """
import concurrent.futures, functools, threading

def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def bare(function):
    return lambda *args, **kwargs: function(*args, **kwargs)

def forgetful(function):
    wrapped(function)

def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()

def in_pool(function):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(function)

def add_test(cls, holds):
    setattr(cls, "test_added", lambda self: self.assertTrue(holds))
"""
IMPORTS = """\
import asyncio, contextlib, ctypes, os, sys, threading, unittest
from unittest import mock
import torch
import devtest
from {helpers} import add_test, bare, forgetful, in_pool, in_thread, wrapped
"""
FOLDERS = ["", "test", "tests/unit", "test/dist", "src/ops/build", "package/tests"]
WRAPPERS = [
    "wrapped",
    "torch.no_grad()",
    "mock.patch.dict(os.environ, X='1')",
    "devtest.tf32_off()",
]
SKIPS_ELSEWHERE = ["devtest.onlyCPU", "devtest.skipCUDA", "devtest.skipCPUIf(lambda: False, 'no')"]
AXES = {
    "devtest.parametrize('n', [1, 2])": "n",
    "devtest.parametrize('pair', {('a', 1), ('b', None), ('c', torch.half)})": "pair",
}
FIXTURES = {
    "setUp": "def setUp(self):",
    "tearDown": "def tearDown(self):",
    "setUpClass": "@classmethod\ndef setUpClass(cls):",
    "tearDownClass": "@classmethod\ndef tearDownClass(cls):",
}
RUNNERS = ["devtest.run_tests()", "sys.exit(devtest.run_tests())", "main()"]


def block(head, *lines):
    return "\n".join([head, *(textwrap.indent(line, "    ") for line in lines or ["pass"])])


@dataclasses.dataclass
class Test:
    name: str
    decorators: list
    parameters: list
    body: str = "self.assertEqual(1, 1)"
    keyword: str = "def"

    def text(self):
        head = f"{self.keyword} {self.name}({', '.join(['self', *self.parameters])}):"
        return "\n".join([*(f"@{each}" for each in self.decorators), block(head, self.body)])


class Case:
    """One class, with whatever stands around it in its file."""

    def __init__(self, name, rng):
        self.name, self.rng = name, rng
        self.base = rng.choice(["devtest.TestCase", "devtest.TestCase", "unittest.TestCase"])
        self.kind = rng.choice(["plain", "parametrized", "generic", "generic"])
        self.place = rng.choice(["own", "own", "mixin", "base", "super"])
        self.tests = [self._test(f"test_{letter}") for letter in "abc"[: rng.randint(1, 3)]]
        self.target = rng.choice(self.tests)
        self.fixtures = {name: "pass" for name in FIXTURES if rng.random() < 0.25}
        self.decorators, self.members, self.before, self.after, self.in_main = [], [], [], [], []
        self.is_instantiated_in_main = rng.random() < 0.2

    def _test(self, name):
        rng = self.rng
        marks = dict.fromkeys(rng.sample(WRAPPERS, rng.randint(0, 2)))
        if self.kind != "plain":
            marks.update(rng.sample(sorted(AXES.items()), rng.randint(0, 1)))
        if self.kind == "generic":
            marks.update(dict.fromkeys(rng.sample(SKIPS_ELSEWHERE, rng.randint(0, 1))))
            if rng.random() < 0.4:
                marks["devtest.dtypes(torch.float32, torch.int8)"] = "dtype"
        parameters = ["device"] if self.kind == "generic" else []
        parameters += filter(None, marks.values())
        return Test(name, rng.sample(sorted(marks), len(marks)), parameters)

    def text(self):
        tests = [test.text() for test in self.tests] + self.members
        own = [block(FIXTURES[name], body) for name, body in self.fixtures.items()]
        parts, bases = list(self.before), self.base
        if self.place == "own":
            own += tests
        elif self.place == "base":
            bases = f"Base{self.name}"
            parts.append(block(f"class {bases}({self.base}):", *tests))
        else:
            bases = f"Mixin{self.name}, {self.base}"
            parts.append(block(f"class Mixin{self.name}:", *tests))
        if self.place == "super":
            for test in self.tests:
                arguments = ", ".join(each.partition("=")[0] for each in test.parameters)
                call = f"return super().{test.name}({arguments})"
                axes = [
                    each for each in test.decorators if "parametrize" in each or "dtypes" in each
                ]
                own.append(Test(test.name, axes, test.parameters, call).text())
        parts += [f"@{each}" for each in self.decorators]
        parts.append(block(f"class {self.name}({bases}):", *own))
        if self.place == "base":
            parts.append(f"del {bases}")
        if not self.is_instantiated_in_main:
            parts += self.instantiation()
        return "\n".join([*parts, *self.after])

    def instantiation(self):
        return {
            "plain": [],
            "parametrized": [f"devtest.instantiate_parametrized_tests({self.name})"],
            "generic": [f"devtest.instantiate_device_type_tests({self.name}, globals())"],
        }[self.kind]

    def main_lines(self):
        return self.in_main + (self.instantiation() if self.is_instantiated_in_main else [])


def _in_body(template):
    def plant(case, holds):
        case.target.body = template.format(holds=holds, check=f"lambda: self.assertTrue({holds})")

    return plant


def _in_fixture(name, template):
    def plant(case, holds):
        case.fixtures[name] = template.format(holds=holds)

    return plant


def _only_when_planted(change):
    return lambda case, holds: None if holds else change(case)


def _shadowed_method(case, holds):
    name = case.target.name + ("_more" if holds else "")
    case.members.append(dataclasses.replace(case.target, name=name, body="pass").text())
    case.place = "mixin" if case.place == "super" else case.place


def _shadowed_class(case, holds):
    name = case.name + ("Other" if holds else "CPU" if case.kind == "generic" else "")
    other = block(f"class {name}({case.base}):", "def test_other(self): pass")
    # Before an instantiation in the main block, the template itself is what gets the name last.
    is_before = case.rng.random() < 0.5 or case.is_instantiated_in_main
    (case.before if is_before else case.after).append(other)


def _hidden_axis(case, holds):
    wrapper = "wrapped" if holds else "bare"
    test = Test("test_hidden", [wrapper, "devtest.parametrize('m', [1, 2])"], ["m=1"])
    case.members.append(test.text())
    case.kind = "parametrized" if case.kind == "plain" else case.kind


def _never_instantiated(case, holds):
    test = Test("test_defaults", ["devtest.parametrize('m', [1, 2])"], ["m=1"])
    case.after.append(block(f"class {case.name}More(unittest.TestCase):", test.text()))
    if holds:
        case.after.append(f"devtest.instantiate_parametrized_tests({case.name}More)")


def _skip_through_super(case, holds):
    """The planted failure is on the device that the base's skip does not cover."""
    case.kind, case.place = "generic", "super"
    skip = "devtest.onlyCUDA" if holds else "devtest.onlyCPU"
    case.tests.append(Test("test_marked", [skip], ["device"], "self.fail()"))


def _unawaited(case, holds):
    case.members.append("async def check(self): pass")
    case.target.body = "asyncio.run(self.check())" if holds else "self.check()"


def _module_fixture(template):
    return lambda case, holds: case.before.append(template.format(holds=holds))


PLANTS = {
    "assertion": _in_body("self.assertTrue({holds})"),
    "subtest": _in_body("with self.subTest(i=1):\n    self.assertTrue({holds})"),
    "subtest, then a skip": _in_body(
        "with self.subTest(i=1):\n    self.assertTrue({holds})\nself.skipTest('enough')"
    ),
    "returns False": _in_body("return {holds}"),
    "returns a tensor": _in_body("return torch.tensor([True, {holds}])"),
    "thread": _in_body("in_thread({check})"),
    "thread that is not joined": _in_body("threading.Timer(0.05, {check}).start()"),
    "error in a thread": _in_body("in_thread(lambda: 1 / {holds})"),
    "future": _in_body("in_pool({check})"),
    "cleanup": _in_body("self.addCleanup({check})"),
    "cleanup after a skip": _in_body("self.addCleanup({check})\nself.skipTest('enough')"),
    "class cleanup": _in_body("self.addClassCleanup(lambda: 1 / {holds})"),
    "module cleanup": _in_body("unittest.addModuleCleanup(lambda: 1 / {holds})"),
    "sys.exit": _in_body("{holds} or sys.exit(0)"),
    "os._exit": _in_body("{holds} or os._exit(0)"),
    "os._exit(256)": _in_body("{holds} or os._exit(256)"),
    "unawaited": _unawaited,
    **{name: _in_fixture(name, "assert {holds}") for name in FIXTURES},
    **{f"exit in {name}": _in_fixture(name, "{holds} or sys.exit(0)") for name in FIXTURES},
    **{f"thread in {n}": _in_fixture(n, "in_thread(lambda: 1 / {holds})") for n in FIXTURES},
    "setUpModule": _module_fixture("def setUpModule(): assert {holds}"),
    "tearDownModule": _module_fixture("def tearDownModule(): assert {holds}"),
    "module cleanup at import": _module_fixture("unittest.addModuleCleanup(lambda: 1 / {holds})"),
    "generator": _only_when_planted(lambda case: setattr(case.target, "body", "yield")),
    "async": _only_when_planted(lambda case: setattr(case.target, "keyword", "async def")),
    "generator fixture": _only_when_planted(lambda case: case.fixtures.update(tearDown="yield")),
    "async fixture": _only_when_planted(
        lambda case: (case.fixtures.pop("setUp", 0), case.members.append("async def setUp(s): 0"))
    ),
    "unexpected success": _only_when_planted(
        lambda case: case.members.append("@unittest.expectedFailure\ndef test_known(self): pass")
    ),
    "decorator without return": _only_when_planted(
        lambda case: case.members.append("@forgetful\ndef test_gone(self): pass")
    ),
    "context manager": _only_when_planted(
        lambda case: case.members.append("@contextlib.contextmanager\ndef test_with(self): yield")
    ),
    "indented too far": _only_when_planted(
        lambda case: setattr(case.target, "body", "pass\ndef test_nested(self): pass")
    ),
    "no_grad on the class": _only_when_planted(
        lambda case: case.decorators.append("torch.no_grad()")
    ),
    "shadowed method": _shadowed_method,
    "shadowed class": _shadowed_class,
    "hidden axis": _hidden_axis,
    "never instantiated": _never_instantiated,
    "skip through super": _skip_through_super,
    "made in the main block": lambda case, holds: case.in_main.append(
        f"add_test({case.name}, {holds})"
        if case.kind != "generic" or case.is_instantiated_in_main
        else f"add_test({case.name}CPU, {holds})"
    ),
}


def build(seed, folder, *, is_planted):
    """Write the project of a seed. Return its plant's name, and the file that the plant is in."""
    rng = random.Random(seed)
    plant = list(PLANTS)[seed % len(PLANTS)]
    count = rng.randint(1, 3)
    chosen, paths = rng.randrange(count), []
    for number in range(count):
        cases = [Case(f"Test{letter}", rng) for letter in "AB"[: rng.randint(1, 2)]]
        home, runner = folder / rng.choice(FOLDERS), rng.choice(RUNNERS)
        has_pytest, has_conftest, has_cmake = (rng.random() < 0.25 for _ in range(3))
        target = rng.choice(cases)
        if number == chosen:
            target.rng = random.Random(seed)  # What a plant draws must not change the other files.
            PLANTS[plant](target, not is_planted)
        home.mkdir(parents=True, exist_ok=True)
        if has_cmake:
            (home.parent if home != folder else home).joinpath("CMakeLists.txt").touch()
        if has_conftest:
            autouse = "import pytest\n@pytest.fixture(autouse=True)\ndef around(): yield\n"
            (folder / "conftest.py").write_text(autouse)
        (home / f"helpers{number}.py").write_text(HELPERS)
        main = [line for case in cases for line in case.main_lines()]
        parts = [
            IMPORTS.format(helpers=f"helpers{number}"),
            "import pytest" if has_pytest else "",
            *(case.text() for case in cases),
            "def main(): devtest.run_tests()",
            block('if __name__ == "__main__":', *main, runner),
        ]
        paths.append(home / f"test_file{number}.py")
        paths[-1].write_text("\n".join(parts) + "\n")
    return plant, paths[chosen]
