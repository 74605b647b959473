"""``--junit``: the XML report that CI systems read."""

import os.path
import re
import time
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree as xml

from devtest._base import events
from devtest._base.events import FAILING_OUTCOMES, OUTCOMES, FailureInfo, RunFinished, TestFinished

_MAX_MESSAGE_LENGTH = 2000
_MAX_TEXT_LENGTH = 2**20  # libxml2 refuses a node of 10 MB.
_ILLEGAL_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COLOR_CODES = re.compile("\x1b\\[[0-9;]*m")
_COUNTED_ELEMENTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(log: list[events.Event], start: events.RunStarted, end: RunFinished) -> bytes:
    """Return a ``testsuite`` for each file, with a ``testcase`` for each test and session error."""
    files: defaultdict[str, list[TestFinished]] = defaultdict(list)
    for event in log:
        if type(event) is TestFinished:
            files[event.file].append(event)
        elif type(event) is events.SessionError:
            files[event.file].append(event.as_result())
    outcomes = {result.outcome for results in files.values() for result in results}
    root = xml.Element("testsuites", name="devtest")
    root.extend(_suite_element(file, results, start.time) for file, results in files.items())
    if message := _hidden_failure(end, outcomes):
        error = events.SessionError("devtest", "run", FailureInfo.from_message(message))
        root.append(_suite_element("devtest", [error.as_result()], start.time))
    for counter in ("tests", "failures", "errors"):
        root.set(counter, str(sum(int(suite.attrib[counter]) for suite in root)))
    root.set("time", f"{time.time() - start.time:.3f}")
    return bytes(xml.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _hidden_failure(end: RunFinished, outcomes: set[events.Outcome]) -> str | None:
    """Return why the run did not pass, if its test cases alone would suggest that it did."""
    if end.interrupted:
        return "The run was interrupted."
    if end.status == events.EXIT_PASSED or outcomes & FAILING_OUTCOMES:
        return None
    if end.status != events.EXIT_NO_TESTS:
        return "Some tests were not run."
    return "The run checked nothing of what was asked for." if "passed" in outcomes else None


def _suite_element(file: str, results: list[TestFinished], start: float) -> xml.Element:
    suite = xml.Element("testsuite", name=markup_safe(file), tests=str(len(results)))
    # Class names include the folder, or CI systems would merge files of the same name.
    package = ".".join(part for part in Path(os.path.splitext(file)[0]).parts if part != "..")
    suite.extend(_case_element(package.lstrip("/\\."), result) for result in results)
    tags = Counter(case[0].tag for case in suite if len(case))
    suite.attrib.update({counter: str(tags[tag]) for counter, tag in _COUNTED_ELEMENTS.items()})
    suite.set("time", f"{sum(result.seconds for result in results):.3f}")
    suite.set("timestamp", time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start)))
    return suite


def _case_element(package: str, result: TestFinished) -> xml.Element:
    cls, name = events.split_name(result.name)
    classname = markup_safe(f"{package}.{cls}" if cls else package)
    case = xml.Element("testcase", classname=classname, name=markup_safe(name))
    case.set("time", f"{result.seconds:.3f}")
    tag = OUTCOMES[result.outcome].junit_element
    if result.outcome in FAILING_OUTCOMES:
        # Many readers accept only one failure for each case, so the subtests share an element.
        failures = [i for i in result.incidents if i.outcome in FAILING_OUTCOMES]
        first = failures[0] if failures else FailureInfo(result.outcome, "", result.outcome, "")
        message = markup_safe(first.message, _MAX_MESSAGE_LENGTH)
        element = xml.SubElement(case, tag, message=message, type=markup_safe(first.type))
        texts = (f"{failure.subtest}\n{failure.text}".lstrip("\n") for failure in failures)
        element.text = markup_safe("\n".join(texts))
    elif tag:
        label = "" if result.outcome == tag else events.outcome_label(result.outcome)
        message = ": ".join(filter(None, (label, result.reason)))
        xml.SubElement(case, tag, message=markup_safe(message, _MAX_MESSAGE_LENGTH))
    if result.output:
        xml.SubElement(case, "system-out").text = markup_safe(result.output)
    return case


def markup_safe(text: str, limit: int | None = _MAX_TEXT_LENGTH) -> str:
    """Escape the characters that XML and HTML cannot hold, and cut the middle from a long text."""
    if limit and len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit} characters cut] {text[-limit // 2 :]}"
    if text.isprintable():
        return text
    return _ILLEGAL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], _COLOR_CODES.sub("", text))
