import json
import random
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from harness import devtest

from devtest.cli import main
from devtest.modeldiff.rules import Renaming

X = torch.arange(1.0, 7.0).view(2, 3)


def test_the_report(tmp_path, save):
    wrong = X.bfloat16()
    wrong[1] += torch.tensor([0, 2, 1])
    save("a", {"z": X, "gone": X, "m": X, "a": X})
    save("b", {"z": X, "new": X, "m": wrong, "a": X * 2})
    done = devtest(tmp_path, "diff", "a", "b")
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout == (
        """\
status             error  limit  max diff  tensor
equal                  0  0.01%         0  z
only in candidate                          new
only in reference                          gone
diverged           23.4%  3.12%         2  m
diverged            100%  0.01%         6  a

First divergence: m
  Why:         the error is 23.4% (up to 3.12% allowed)
  Reference:   float32 (2, 3), mean 3.5, std 1.70783, from 1 to 6
  Candidate:   bfloat16 (2, 3), mean 4, std 2.3094, from 1 to 7
  Error:       23.4% overall, 23.4% in the worst row, best factor 1.17582, rel_diff 0.0228
  Max diff:    2 at index (1, 1): 7, and should be 5
  Worst slice: position 1 of dim 0, with 100% of the squared difference
  Limits:      the bfloat16 default

If the runs name one tensor differently, give --rename OLD=NEW.
FAILED (5 tensors: 2 diverged, 1 equal, 1 only in candidate, 1 only in reference)
"""
    )


def test_a_long_table_is_cut_around_the_first_divergence(save, diff):
    save("a", {f"t{n}": X for n in range(99)})
    save("b", {f"t{n}": X * (n < 50) for n in range(99)})
    assert "(47 more)" in diff("a", "b").text and "(44 more)" in diff("a", "b").text
    assert "more)" not in diff("a", "b", "-v").text


def test_one_side_only_fails_in_both_directions(save, diff):
    save("a", {"x": X}), save("b", {"x": X, "y": X})
    assert diff("a", "b").first["status"] == "only_in_candidate"
    assert (done := diff("b", "a")).status == 1 and done.first["status"] == "only_in_reference"
    assert diff("a", "b", "--ignore", "y").status == diff("b", "a", "--only", "x").status == 0


RULES = {
    "rules.toml": """\ufeff# A port.
ignore = "extra"
[rename]
"h.*" = "layers.*"
"h.*.fc" = "layers.*.up"
[thresholds]
"*" = 0
layers.10.up = "5%"
""",
    "rules.json": json.dumps(
        {
            "rename": {"h.*.fc": "layers.*.up", "h.*": "layers.*"},
            "thresholds": {"layers.10": 0.05},
            "ignore": ["extra"],
        }
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_rules_from_a_file(name, save, diff):
    save("a", {"h.1.fc:output": X, "h.10.fc:output": X, "h.1.fc2": X})
    save("b", {"layers.1.up:output": X, "layers.10.up:output": X * 1.04, "layers.1.fc2": X})
    Path(name).write_text(RULES[name], encoding="utf-8")
    assert diff("a", "b", "--rules", name).status == 0
    assert diff("a", "b", "--rules", name, "--baseline", "a").status == 0
    assert diff("a", "b", "--rules", name, "--threshold", "layers.10.up=3%").status == 1


def test_names_can_be_swapped_and_prefixes_dropped(save, diff):
    save("a", {"module.p": X, "module.q": -X}), save("b", {"q": X, "p": -X})
    assert diff("a", "b", "--rename", "module.p=q", "--rename", "module.q=p").status == 0
    assert set(diff("a", "b", "--rename", "module=").rows) == {"p", "q"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--only layer1", "Did you mean 'layer.1'"),
        ("--threshold other=1", "matches no name"),
        ("--threshold 0.1", "'*=0.1'"),
        ("--threshold *=0,1", "such as 0.05"),
        ("--threshold *=nan", "such as 0.05"),
        ("--shard *=mean", "a dim, 'sum'"),
        ("--rename layer.*=x", "gives both"),
        ("--rename layer=*", "more stars"),
        ("--baseline empty", "no tensor in common"),
        ("--html a", "is an input"),
        ("--html a/rank-0.jsonl/x", "Cannot write"),
        ("--rules absent.toml", "No such file"),
        ("--rules flat.json", "under `rename`"),
        ("--rules twice.json", "given twice"),
        ("--rules late.toml", "Move it above"),
    ],
)
def test_bad_options(options, words, save, diff):
    save("a", {"layer.1": X, "layer.2": X}), save("empty", {})
    Path("flat.json").write_text('{"a": "b"}')
    Path("twice.json").write_text('{"thresholds": {"*": 0, "*": 1}}')
    Path("late.toml").write_text('[rename]\nignore = ["x"]')
    done = diff("a", "a", *options.split())
    assert done.status == 2 and words in done.text


BAD_RULES = {
    "deep.json": ("[" * 10**5, "is nested too deep"),
    "deep.toml": ("only = " + "[" * 10**5, "is nested too deep"),
    "dotted.toml": ("[rename]\n" + "a." * 900 + "a = 'b'", "is nested too deep"),
    "long.json": (json.dumps({"rename": {"a" * 10**5: {"b": "c"}}}), "more than 10,000 characters"),
    "number.toml": ("only = 0x" + "f" * 10**4, "a number with thousands of digits"),
    "rules.yaml": ("ignore: [x]", "is not TOML"),
    "case.toml": ("Ignore = ['x']", "Did you mean 'ignore'?"),
}


@pytest.mark.parametrize("name", BAD_RULES)
def test_a_bad_rules_file(name, save, diff):
    text, words = BAD_RULES[name]
    Path(name).write_text(text)
    done = diff(save("a", {"x": X}), "a", "--rules", name)
    assert done.status == 2 and name in done.text and words in done.text


def test_a_checkpoint_given_as_the_rules_is_not_read(save, diff):
    with open("model.bin", "wb") as file:
        file.truncate(2**33)
    assert "larger than 128 MiB" in diff(save("a", {"x": X}), "a", "--rules", "model.bin").text


def test_a_pattern_with_many_stars_does_not_backtrack(save, diff):
    assert diff(save("a", {"a" * 200: X}), "a", "--ignore", "*a" * 30 + "b").status == 0


def test_renaming_agrees_with_a_regular_expression_that_backtracks():
    rng = random.Random(0)
    for _ in range(2000):
        pattern = "".join(rng.choices("ab.**", k=rng.randrange(6))) + rng.choice("ab*")
        name = "".join(rng.choices("ab.", k=rng.randrange(9)))
        found = re.match(re.escape(pattern).replace(r"\*", "(.*?)") + r"(?=\.|$)", name)
        new = "|" + "*|" * pattern.count("*")
        expected = "|".join(["", *found.groups(), name[found.end() :]]) if found else name
        assert Renaming({pattern: new}).apply(name) == expected


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(save, diff):
    name = '"></title><script>alert(1)</script><img src=x>{{ 1 }}'
    save("a", {"same": X, "near": X, name: X, "nan": X, "gone": X, "huge": X * 0})
    save("b", {"same": X, "near": X + 1e-6, name: X * 2, "nan": X / 0 * 0, "huge": X.double()})
    assert diff("a", "b", "--html", "out/page.html").status == 1
    page = Page("out/page.html")
    assert name in page.text and not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    rows = {f"#{found['id']}" for _, found in page.tags if "id" in found}
    assert {found["href"] for _, found in page.tags if "href" in found} == rows
    heights = [float(found["cy"]) for tag, found in page.tags if tag == "circle"]
    assert heights[0] > heights[1] > heights[2] > heights[5] > heights[3] == heights[4]


def test_two_reports_cannot_share_a_place(save, diff, tmp_path):
    found = diff(save("a", {"x": 1}), "a", "--html", tmp_path / "report.json")
    assert found.status == 2 and "--json and --html" in found.text


@pytest.mark.parametrize("mistake", ["absent", "a --no-such-option", "a --only other"])
def test_a_diff_that_stops_leaves_no_report_that_passes(save, mistake):
    def status_of(words):
        with pytest.raises(SystemExit) as stop:
            main(["diff", "a", *words.split(), "--json", "d.json", "--html", "d.html"])
        return stop.value.code, json.loads(Path("d.json").read_text())["passed"]

    save("a", {"x": X})
    assert status_of("a") == status_of("a") == (0, True)
    assert status_of(mistake) == (2, False) and "has not ended" in Page("d.html").text
    assert status_of("a") == (0, True)
