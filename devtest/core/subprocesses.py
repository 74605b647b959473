"""Running a piece of Python in a fresh interpreter."""

import subprocess
import sys
from collections.abc import Mapping

from devtest._base import settings


class SubprocessHelpers:
    """The static methods of ``TestCase`` that run code in another process."""

    @staticmethod
    def run_process_no_exception(
        code: str, env: Mapping[str, str] | None = None
    ) -> tuple[bytes, bytes]:
        """Run ``python -c code`` and return its stdout and stderr, however it ends."""
        finished = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True)
        return finished.stdout, finished.stderr

    @staticmethod
    def runWithPytorchAPIUsageStderr(code: str) -> str:
        """Run ``code`` with torch logging each API that it uses, and return its stderr."""
        env = settings.child_environment(PYTORCH_API_USAGE_STDERR="1", PYTHONIOENCODING="utf-8")
        _, stderr = SubprocessHelpers.run_process_no_exception(code, env)
        return stderr.decode(errors="backslashreplace")
