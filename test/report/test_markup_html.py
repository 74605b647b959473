import html.parser
import os
import re
import shutil
import subprocess

import pytest
from harness import devtest, write

HOSTILE = "</pre></summary><script>document.title='owned'</script><img src=x>\"'&amp;"
SUITE = f"""
import os
from devtest import OpInfo, ops

EARLIER, HOSTILE = os.path.exists("earlier"), {HOSTILE!r}
OPS = [OpInfo(name, op=torch.neg, dtypes=[torch.float32, torch.int8]) for name in ("neg", HOSTILE)]

class T(TestCase):
    @ops(OPS)
    def test_op(self, device, dtype, op):
        print(HOSTILE, "\\0")
        self.assertTrue(EARLIER or op.name == "neg" or dtype is torch.int8, HOSTILE + "\\ud800")

    def test_mended(self): self.assertFalse(EARLIER)

    @unittest.skipUnless(EARLIER, HOSTILE)
    def test_dropped(self): pass

    locals()["test_old" if EARLIER else "test_new"] = lambda self: None

devtest.instantiate_device_type_tests(T, globals())
"""


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.ids, self.text = set(), set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for key, value in attributes if key in ("href", "src")}
        self.ids |= {f"#{value}" for key, value in attributes if key == "id"}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    write(folder, SUITE)
    (folder / "earlier").touch()
    devtest(folder, "run")
    (folder / "earlier").unlink()
    (folder / "events.jsonl").rename(folder / "before")
    devtest(folder, "run", "--html", "run.html", "--baseline", "before")
    devtest(folder, "report", "events.jsonl", "--html", "merged.html", "--baseline", "before")
    return folder


def check(text):
    page = Page(text)
    assert page.tags.isdisjoint({"script", "img", "link"})
    assert page.links and page.links <= page.ids
    assert page.text.count(HOSTILE) >= 5 and "FAILED (failures=1, skipped=1)" in page.text
    assert "devtest run 'test_it.py::TCPU.test_op_</pre>" in page.text
    assert re.search(r"neg\s*ok\s*ok", page.text) and re.search(r"&amp;\s*ok\s*FAIL", page.text)
    for kind, name in (
        ("Newly failing", "test_op"),
        ("No longer checked", "test_dropped"),
        ("Now passing", "test_mended"),
        ("Gone", "test_old"),
        ("New", "test_new"),
    ):
        assert f"{kind}: 1test_it.py::TCPU.{name}" in page.text


@pytest.mark.parametrize("name", ["run.html", "merged.html"])
def test_the_page_has_every_part_and_text_stays_text(folder, name):
    check((folder / name).read_text("utf-8"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_reads_it_the_same(folder, tmp_path):
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    profile, page = f"--user-data-dir={tmp_path}", (folder / "run.html").as_uri()
    command = ["chromium", *flags.split(), *as_root, profile, page]
    check(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
