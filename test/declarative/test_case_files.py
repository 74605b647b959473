"""How each format of case file is read, and the errors for a bad file."""

import json
import math

import pytest
import yaml
from harness import run
from hypothesis import given, settings, strategies as st

SUITE = """
    class T(TestCase):
        @devtest.cases(path)
        def test(self, case):
            seen[self._testMethodName] = dict(case)
            assert "red" not in case

        def test_other(self): ...

    devtest.instantiate_parametrized_tests(T)
"""


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    seen = {}
    outcomes = run(SUITE, path=path, seen=seen)
    assert outcomes.kinds.pop("T.test_other") == "pass"
    return seen, outcomes


A, B = '{"name": "a", "x": [1, 0.001]}', '{"name": "b", "red": true}'
SAME = {
    "list.json": (f"[\n{A},\n\n{B}]", 4),
    "keyed.json": (f'{{"cases": [\n{A},\n{B}]}}', 3),
    "named.JSON": ('{"a": {"x": [1, 1e-3]},\n"b": {"red": true}}', 2),
    "windows.json": (f"\ufeff[{A},\r\n{B}]\r\n", 2),
    "lines.jsonl": (f"{A}\n\n{B}\n", 3),
    "list.toml": ('[[c]]\nname = "a"\nx = [\n1, 1e-3]\n[[c]] # b\nname = "b"\nred = true', 5),
    "named.toml": ("[a]\nx = [1, 1e-3]\n[b]\nred = true", 3),
    "list.yaml": ("- name: a\n  x: [1, 1e-3]\n- {name: b, red: true}", 3),
    "named.yml": ("a:\n  x: [1, 1e-3]\nb:\n  red: true", 4),
    "documents.yaml": (f"---\n{A}\n---\n{B}\n---\n", 4),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_records_and_a_failure_names_its_own(tmp_path, name):
    text, line = SAME[name]
    seen, outcomes = read(tmp_path / name, text)
    assert seen == {"test_a": json.loads(A), "test_b": json.loads(B)}
    assert outcomes.kinds == {"T.test_a": "pass", "T.test_b": "fail"}
    assert f"Record 2 ('b') of {tmp_path / name}:{line}\n" in outcomes.texts["T.test_b"]


BOMB = "- a0: &a0 [1, 1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
BAD = [
    ("a.json", "", ": it has no records"),
    ("a.json", "[]", ": it has no records"),
    ("a.json", '{"cases": []}', ": it has no records"),
    ("a.toml", "# nothing", ": it has no records"),
    ("a.yaml", "# nothing", ": it has no records"),
    ("a.json", "3", ": it holds one value"),
    ("a.json", A, ": it holds the keys name, x"),
    ("a.json", f"[{A}, 3]", ": record 2: it is 3"),
    ("a.json", f"[{A},\n{{}}]", ":2: record 2: it is {}"),
    ("a.json", f"[{A},\n{A}\n{A}]", ":3: this is not JSON"),
    ("a.json", '[{"x": 1, "y": {"x": "{"}},\n{"x": 1,\n"x": 2}]', ":3: the key 'x' is given twice"),
    ("a.json", b'[\n{"name": "\xe9"}]', ":2: this is not UTF-8"),
    ("a.json", "[" * 100_000, ": it is nested more than 64"),
    ("a.json", f'[{{"x": {"9" * 5000}}}]', ": it has a number with thousands"),
    ("a.jsonl", f"{A}\n\n{{x}}", ":3: this is not JSON"),
    ("a.jsonl", f'{A}\n{{"skip": 0}}', ":2: record 2: `skip` is 0"),
    ("a.jsonl", '{"dtypes": ["flaot32"]}', ":1: record 1: 'flaot32' is not a dtype. Did you"),
    ("a.jsonl", '{"dtypes": []}', ":1: record 1: `dtypes` is empty"),
    ("a.toml", "[[c]]\nx = 1\nx = 2", ":3: this is not TOML"),
    ("a.toml", "[[c]]\nx = 1\n[[d]]\nx = 2", ": it holds the keys c, d"),
    ("a.toml", "x = " + "[" * 100_000, ": it is nested more than 64"),
    ("a.yaml", "- x: [1\n- y: 2", ":2: this is not YAML"),
    ("a.yaml", "- x: 1\n- y: \x00", ":2: this is not YAML"),
    ("a.yaml", "- x: 1\n  x: 2", ":2: the key 'x' is given twice"),
    ("a.yaml", "- x: 1\n  skip: no", ":1: record 1: `skip` is 'no'"),
    ("a.yaml", "- x: !!python/name:math.pi", ":1: the tag"),
    ("a.yaml", "- &a {x: *a}", ":1: *a names no anchor"),
    ("a.yaml", "- {<<: 1}", ":1: `<<` merges only mappings"),
    ("a.yaml", "- {[1]: 1}", ":1: a key must be"),
    ("a.yaml", "[" * 100 + "]" * 100, ":1: it is nested more than 64"),
    ("a.yaml", BOMB, ":22: its aliases stand for more than 10,000,000 values"),
    ("a.yaml", BOMB[: BOMB.index("  a18")], ": its aliases stand for 1,048,534 values, too many"),
    ("a.yaml", f"- a: &a {'x' * 10**5}\n  name: [{'*a,' * 10**4}]", ":2: its aliases stand for"),
    ("a.yaml", f"- a: &a\n    ? {'x' * 10**5}\n  b: [{'*a,' * 10**4}]", ":3: its aliases stand"),
    ("a.yaml", f"- &a {{name: {'x' * 2000}}}\n- *a", ": record 1: `name` has more than 1,000"),
    ("a.yaml", f"- name: 0x{'f' * 5000}", ":1: record 1: `name` is a number with thousands"),
    ("a.toml", f"[[c]]\nskip = 0x{'f' * 5000}", ":1: record 1: `skip` is a number with thousands"),
    ("a.toml", "[[c]]\n" + "a." * 900 + "a = 1", ": it is nested more than 64"),
    *(
        ("a.yaml", f"- skip: {word}", ":1: record 1: `skip` is '")
        for word in ("None", "'null'", "NIL", "'0'", "N/A", "flase", "false,", "'~'", "' '")
    ),
    ("a.csv", "x\n1", ": its name must end in one of .json"),
]


@pytest.mark.parametrize("name, text, message", BAD, ids=range(len(BAD)))
def test_a_bad_file_is_an_error_of_its_test_that_says_where(tmp_path, name, text, message):
    _, outcomes = read(tmp_path / name, text)
    assert [*outcomes.kinds.values()] == ["error"]
    assert name + message in "".join(outcomes.texts.values())


@pytest.mark.parametrize(
    "name, text, hint",
    [
        ("a.json", f"[{A},\n]", "comma"),
        ("a.json", f"// Cases.\n[{A}]", "JSON has no comments"),
        ("a.toml", "[[c]]\nx =\xa01", "has a no-break space"),
        ("a.yaml", "- x:\xa01\n  y: 2", "has a no-break space"),
        ("a.yaml", "a:\n\tx: 1", r"The line is '\tx: 1'"),
    ],
    ids=range(5),
)
def test_a_syntax_error_names_a_cause_that_is_hard_to_see(tmp_path, name, text, hint):
    assert hint in read(tmp_path / name, text)[1].texts["T.test"]


def test_a_missing_file_gets_a_suggestion(tmp_path):
    (tmp_path / "forward.json").touch()
    outcomes = run(SUITE, path=tmp_path / "froward.json")
    assert "Did you mean 'forward.json'?" in outcomes.texts["T.test"]


def test_a_record_that_is_nested_too_deep_is_an_error(tmp_path):
    _, outcomes = read(tmp_path / "a.json", f'[{A}, {{"x": {"[" * 70}{"]" * 70}}}]')
    assert outcomes.kinds == {"T.test_a": "pass", "T.test_case_2": "error"}


def test_yaml_is_read_by_the_core_schema(tmp_path):
    text = "- {on: [no, off, 1e3, 010, 0x1f, 1:30, 2001-01-01, '1', !!str 2, -.inf, ~, True]}"
    [record] = read(tmp_path / "a.yaml", text)[0].values()
    values = ["no", "off", 1e3, 10, 31, "1:30", "2001-01-01", "1", "2", -math.inf, None, True]
    assert repr(record) == repr({"on": values})


def test_yaml_merges_let_own_and_earlier_keys_win(tmp_path):
    text = "- &a {x: 1, y: 1}\n- &b {y: 2, z: 2}\n- {x: 3, <<: [*a, *b]}"
    assert read(tmp_path / "a.yaml", text)[0]["test_case_3"] == {"x": 3, "y": 1, "z": 2}


def test_names_may_repeat_or_be_absent_and_stay_loadable(tmp_path):
    names = ["a", "a", "a_2", "a", None, "x.y z", "x y-z", 0, "e\u0301"]
    seen, _ = read(tmp_path / "a.json", json.dumps([{"name": name} for name in names]))
    labels = ["a", "a_2", "a_2_2", "a_3", "case_5", "x_y_z", "x_y_z_2", "0", "é"]
    assert {k: v["name"] for k, v in seen.items()} == {
        f"test_{label}": name for label, name in zip(labels, names, strict=True)
    }


TEXT = st.text("ab: #-'\"\n\u2028é{", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_what_a_writer_dumps_is_read_back(tmp_path_factory, value):
    folder, record = tmp_path_factory.mktemp("dumped"), {"x": value}
    texts = {
        "a.jsonl": json.dumps(record, ensure_ascii=False),
        "a.yaml": yaml.safe_dump([record], sort_keys=False),
    }
    for name, text in texts.items():
        assert repr(read(folder / name, text)[0]) == repr({"test_case_1": record})
