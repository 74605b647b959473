"""``--junit``: the XML that CI systems read."""

import datetime
import os.path
import re
import time
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree as xml

from devtest._base.events import (
    EXIT_NO_TESTS,
    EXIT_PASSED,
    FAILING_OUTCOMES,
    Event,
    FailureInfo,
    RunFinished,
    SessionError,
    TestFinished,
    split_name,
)

_LONGEST_MESSAGE = 2000
_TAGS = {"failed": "failure", "unexpected_success": "failure", "error": "error"}
_COUNTERS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


class JUnit:
    """Writes one suite for each file, with one case for each test and each problem."""

    def __init__(self) -> None:
        self._start = time.time()
        self._results: defaultdict[str, list[TestFinished]] = defaultdict(list)

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished:
            self._results[event.file].append(event)
        elif type(event) is SessionError:
            self(event.as_result())

    def render(self, end: RunFinished) -> bytes:
        if text := self._unexplained_status(end):
            incident = FailureInfo("error", "RuntimeError", text, text)
            extra = [("devtest", [TestFinished("devtest", "run", "error", incidents=(incident,))])]
        else:
            extra = []
        root = xml.Element("testsuites", name="devtest")
        root.extend(self._suite(*entry) for entry in [*self._results.items(), *extra])
        for counter in ("tests", "failures", "errors"):
            root.set(counter, str(sum(int(suite.attrib[counter]) for suite in root)))
        root.set("time", f"{time.time() - self._start:.3f}")
        data: bytes = xml.tostring(root, "utf-8", xml_declaration=True)
        return data + b"\n"

    def _unexplained_status(self, end: RunFinished) -> str | None:
        """Say why the run is not OK, if a reader of its cases could think that it is."""
        if end.interrupted:
            return "The run was interrupted."
        outcomes = {result.outcome for results in self._results.values() for result in results}
        if end.status == EXIT_PASSED or outcomes.intersection(FAILING_OUTCOMES):
            return None
        if end.status != EXIT_NO_TESTS:
            return "Some tests were not run."
        return "The run checked nothing of what was asked for." if "passed" in outcomes else None

    def _suite(self, file: str, results: list[TestFinished]) -> xml.Element:
        suite = xml.Element("testsuite", name=printable(file), tests=str(len(results)))
        # The path tells apart files of one name, which CI systems would merge.
        package = ".".join(part for part in Path(os.path.splitext(file)[0]).parts if part != "..")
        suite.extend(_case(package.lstrip("/\\."), result) for result in results)
        tags = Counter(case[0].tag for case in suite if len(case))
        suite.attrib.update({counter: str(tags[tag]) for counter, tag in _COUNTERS.items()})
        suite.set("time", f"{sum(result.seconds for result in results):.3f}")
        suite.set("timestamp", f"{datetime.datetime.fromtimestamp(self._start):%Y-%m-%dT%H:%M:%S}")
        return suite


def _case(package: str, result: TestFinished) -> xml.Element:
    cls, name = split_name(result.name)
    case = xml.Element(
        "testcase",
        classname=printable(f"{package}.{cls}" if cls else package),
        name=printable(name),
        time=f"{result.seconds:.3f}",
    )
    if result.outcome in _TAGS:
        # Many readers take one verdict for each case, so the subtests share it.
        red = [incident for incident in result.incidents if incident.outcome in _TAGS]
        first = red[0] if red else FailureInfo(result.outcome, "", result.outcome, "")
        message = printable(first.message, _LONGEST_MESSAGE)
        verdict = xml.SubElement(
            case, _TAGS[result.outcome], message=message, type=printable(first.type)
        )
        verdict.text = printable("\n".join(f"{i.subtest}\n{i.text}".lstrip("\n") for i in red))
    elif result.outcome != "passed":
        kind = "" if result.outcome == "skipped" else result.outcome.replace("_", " ")
        message = ": ".join(filter(None, (kind, result.reason)))
        xml.SubElement(case, "skipped", message=printable(message, _LONGEST_MESSAGE))
    if result.output:
        xml.SubElement(case, "system-out").text = printable(result.output)
    return case


_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COLORS = re.compile("\x1b\\[[0-9;]*m")
_LONGEST = 2**20  # libxml2 refuses a node of 10 MB.


def printable(text: str, limit: int | None = _LONGEST) -> str:
    """Spell out the characters that markup cannot hold, and cut the middle from a long text."""
    if limit and len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit} characters cut] {text[-limit // 2 :]}"
    if text.isprintable():
        return text
    return _FORBIDDEN.sub(lambda found: ascii(found[0])[1:-1], _COLORS.sub("", text))
