"""``--junit``: the XML that CI systems read."""

import datetime
import time
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree as xml

from devtest.atomic import write_atomically
from devtest.events import Began, Ended, Event, Incident, Problem, Result, split_name
from devtest.report.text import printable

_LONGEST_MESSAGE = 2000
_TAGS = {"failed": "failure", "unexpected_success": "failure", "error": "error"}
_COUNTERS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


class JUnit:
    """Writes one suite for each file, with one case for each test and each problem."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._start = time.time()
        self._results: defaultdict[str, list[Result]] = defaultdict(list)

    def __call__(self, event: Event) -> None:
        if type(event) is Result:
            self._results[event.file].append(event)
        elif type(event) is Problem:
            self(event.as_result())
        elif type(event) is Began:  # A run that dies must not leave an earlier, green report.
            self._save(_unfinished("The run died before it could write its report."))
        elif type(event) is Ended:
            self._save(_unfinished("The run was interrupted.") if event.interrupted else {})

    def _save(self, extra: dict[str, list[Result]]) -> None:
        root = xml.Element("testsuites", name="devtest")
        root.extend(self._suite(*entry) for entry in {**self._results, **extra}.items())
        for counter in ("tests", "failures", "errors"):
            root.set(counter, str(sum(int(suite.attrib[counter]) for suite in root)))
        root.set("time", f"{time.time() - self._start:.3f}")
        write_atomically(self._path, xml.tostring(root, "utf-8", xml_declaration=True) + b"\n")

    def _suite(self, file: str, results: list[Result]) -> xml.Element:
        suite = xml.Element("testsuite", name=printable(file), tests=str(len(results)))
        # The path tells apart files of one name, which CI systems would merge.
        package = ".".join(part for part in Path(file).with_suffix("").parts if part != "..")
        suite.extend(_case(package.lstrip("/\\."), result) for result in results)
        tags = Counter(case[0].tag for case in suite if len(case))
        suite.attrib.update({counter: str(tags[tag]) for counter, tag in _COUNTERS.items()})
        suite.set("time", f"{sum(result.seconds for result in results):.3f}")
        suite.set("timestamp", f"{datetime.datetime.fromtimestamp(self._start):%Y-%m-%dT%H:%M:%S}")
        return suite


def _unfinished(text: str) -> dict[str, list[Result]]:
    incident = Incident("error", "RuntimeError", text, text)
    return {"devtest": [Result("devtest", "run", "error", incidents=(incident,))]}


def _case(package: str, result: Result) -> xml.Element:
    cls, name = split_name(result.name)
    case = xml.Element(
        "testcase",
        classname=printable(f"{package}.{cls}" if cls else package),
        name=printable(name),
        time=f"{result.seconds:.3f}",
    )
    if red := [incident for incident in result.incidents if incident.outcome in _TAGS]:
        # Many readers take one verdict for each case, so the subtests share it.
        message = printable(red[0].message, _LONGEST_MESSAGE)
        verdict = xml.SubElement(
            case, _TAGS[result.outcome], message=message, type=printable(red[0].type)
        )
        verdict.text = printable("\n".join(f"{i.subtest}\n{i.text}".lstrip("\n") for i in red))
    elif result.outcome != "passed":
        kind = "" if result.outcome == "skipped" else result.outcome.replace("_", " ")
        message = ": ".join(filter(None, (kind, result.reason)))
        xml.SubElement(case, "skipped", message=printable(message, _LONGEST_MESSAGE))
    if result.output:
        xml.SubElement(case, "system-out").text = printable(result.output)
    return case
