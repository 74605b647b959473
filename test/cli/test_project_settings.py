"""``[tool.devtest]`` in pyproject.toml."""

import pytest

from devtest.cli import options, parser_of

TABLE = """
[tool.devtest]
jobs = 3
device = ["cpu", "sim"]
seed = 7
failfast = true
verbose = false
junit = "out/report.xml"
paths = ["tests"]
pytest-args = ["--factor", "3"]
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def parse(text, *words, command="run"):
        (tmp_path / "pyproject.toml").write_bytes(text.encode())
        arguments = options.parse(parser_of(command), words)
        return options.make_config(arguments), vars(arguments).get("paths")

    return parse


@pytest.mark.parametrize(
    "text", [TABLE, "\ufeff" + TABLE.replace("\n", "\r\n"), TABLE.replace("t-args", "t_Args")]
)
def test_the_table_gives_what_the_flags_give(parse, text):
    flags = "tests -j 3 --device cpu,sim --seed 7 -x --junit out/report.xml -- --factor 3"
    assert parse(text) == parse("", *flags.split())


def test_a_flag_or_a_variable_replaces_its_key(parse, monkeypatch):
    monkeypatch.setenv("DEVTEST_SEED", "9")
    config, paths = parse(TABLE, "a.py", "--device", "cpu", "--", "-l")
    assert (config.devices, config.seed, config.jobs, paths) == (("cpu",), 9, 3, ["a.py"])
    assert config.pytest_arguments == ("--factor", "3", "-l")


def test_in_a_subfolder_and_with_other_commands(parse, tmp_path, monkeypatch):
    assert parse(TABLE, command="list")[0].junit is None
    assert parse(TABLE, command="check")[0].pytest_arguments == ()
    (tmp_path / "tests").mkdir()
    monkeypatch.chdir(tmp_path / "tests")
    config, paths = parse(TABLE)
    assert config.junit == str(tmp_path / "out/report.xml") and paths == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.devtest]\njbos = 2", "unknown key 'jbos'. Did you mean 'jobs'?"),
        ("[tool.devtest]\njobs = 0", "jobs must be auto or a number"),
        ("[tool.devtest]\njobs = [1]", "takes one value"),
        ("[tool.devtest]\nseed = true", "must hold text or a number"),
        ("[tool.devtest]\nfailfast = 'no'", "true or false"),
        ("[tool.devtest]\npaths = 'tests'", "must be a list"),
        ("[tool.devtest]\njobs = 1\nJobs = 2", "given twice"),
        ("[tool.DevTest]\njobs = 1", "Write [tool.devtest]"),
        ("[devtest]\njobs = 1", "Write [tool.devtest]"),
        ("[tool.devtest]\njobs 1", "pyproject.toml:2: this is not TOML"),
    ],
)
def test_a_fault_is_named(parse, capsys, text, message):
    with pytest.raises(SystemExit) as stop:
        parse(text)
    assert stop.value.code == 2 and message in capsys.readouterr().err
