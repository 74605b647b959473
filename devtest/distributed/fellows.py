"""One test under torchrun: its parents agree to start it, and then share what their ranks said."""

import collections
import hashlib
import secrets
import unittest
from collections.abc import Iterator

from devtest.distributed.meeting import Meeting
from devtest.distributed.reports import Kind, Record, Report
from devtest.distributed.torchrun import END_OF_TEST, START_OF_TEST, Answer, Launch
from devtest.distributed.verdict import judge
from devtest.errors import UsageError
from devtest.torch_names.ports import find_free_port

__unittest = __tracebackhide__ = True

_runs: collections.Counter[str] = collections.Counter()


class Fellows:
    """The other parents of a test. Each calls ``agree`` and then ``share``, or else ``excuse``."""

    def __init__(self, launch: Launch, test_id: str) -> None:
        self.launch = launch
        self._step = [START_OF_TEST, test_id]
        self._is_awaited_at: str | None = START_OF_TEST
        _runs[test_id] += 1
        name = hashlib.sha256(f"{test_id} {_runs[test_id]}".encode()).hexdigest()[:16]
        self.store_file = launch.folder / name
        """A path that is the same for all parents on this machine."""

    def agree(self, size: int) -> Meeting:
        """Return once all are ready to start ``size`` ranks, or raise what the test should."""
        place, self._is_awaited_at = self.launch.place, None
        offer = {"size": size, "port": find_free_port(), "key": secrets.token_hex(8)}
        answers = self.launch.gather(self._step, offer)
        if objection := judge(list(self._absences(answers))):
            raise objection
        offers = [answer.value for answer in answers if answer]
        if len({offer["size"] for offer in offers}) > 1:
            sizes = [offer["size"] for offer in offers]
            raise UsageError(f"world_size differs from rank to rank: {sizes}. Make it the same.")
        if size > place.size:
            raise unittest.SkipTest(f"Needs {size} ranks; torchrun started {place.size}")
        self._is_awaited_at = END_OF_TEST
        return Meeting(size, offers[0]["port"], place, offers[0]["key"])

    def excuse(self, report: Report) -> None:
        """Tell the others, if they are waiting for this parent, why it leaves the test."""
        if self._is_awaited_at == END_OF_TEST:
            text = f"Its parent started it, and then {report.kind.value}:\n{report.text}"
            self.share([_absent(self.launch.place.rank, Report(Kind.LOST, text))], 0)
        elif self._is_awaited_at == START_OF_TEST:
            self._is_awaited_at = None
            self.launch.gather(self._step, {"excuse": [report.kind.name, report.text]})

    def share(self, own: list[Record], timeout: float) -> list[Record]:
        """Give the records of this parent's ranks, and return everyone's."""
        self._is_awaited_at = None
        answers = self.launch.gather(
            [END_OF_TEST],
            [record.to_json() for record in own],
            extra_seconds=timeout,
            urgent=any(record.has_given_up for record in own),
        )
        records = []
        for rank, answer in enumerate(answers):
            if answer is None or answer.value is None:
                records.append(_absent(rank, Report(Kind.LOST, self._whereabouts(answer))))
            else:
                records += map(Record.from_json, answer.value)
        return records

    def _absences(self, answers: list[Answer | None]) -> Iterator[Record]:
        for rank, answer in enumerate(answers):
            if answer is None:
                yield _absent(rank, Report(Kind.LOST, self._whereabouts(answer)))
            elif answer.value is None:
                advice = f"{self._whereabouts(answer)} Select the same tests on every rank."
                yield _absent(rank, Report(Kind.MISUSE, advice))
            elif excuse := answer.value.get("excuse"):
                yield _absent(rank, Report(Kind[excuse[0]], excuse[1]))

    def _whereabouts(self, answer: Answer | None) -> str:
        if answer is None:
            return f"Its torchrun process has died, or was silent for {self.launch.patience} s."
        if answer.step[0] == START_OF_TEST:
            return f"Its torchrun process is at {answer.step[1]}."
        return "Its torchrun process has ended its run."


def _absent(rank: int, report: Report) -> Record:
    return Record(rank, [report, Report(Kind.FINISHED)], exit_code=0)
