"""Flags that reflect environment variables, as they were when the first of them was imported.

They change nothing: devtest does not run tests under dynamo, inductor or crossref.
"""

from devtest._base import settings


def flag_or_default(variable: str, *, default: bool) -> bool:
    """Read an on/off variable, or return ``default`` if it is unset or empty."""
    return settings.flag(variable) if settings.text(variable) else default


IS_CI = bool(settings.text("CI"))
IS_FBCODE = settings.flag("PYTORCH_TEST_FBCODE")
IS_REMOTE_GPU = settings.flag("PYTORCH_TEST_REMOTE_GPU")
IS_SANDCASTLE = flag_or_default("SANDCASTLE", default=settings.text("TW_JOB_USER") == "sandcastle")

TEST_WITH_SLOW = settings.flag(settings.SLOW_KEY)
TEST_CUDA_MEM_LEAK_CHECK = settings.flag(settings.LEAK_CHECK_KEY)
NOTEST_CPU = "cpu" in settings.split_names(
    settings.text(settings.PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY).casefold()
)

PYTORCH_CUDA_MEMCHECK = settings.flag("PYTORCH_CUDA_MEMCHECK")
TEST_WITH_ASAN = settings.flag("PYTORCH_TEST_WITH_ASAN")
TEST_WITH_DEV_DBG_ASAN = settings.flag("PYTORCH_TEST_WITH_DEV_DBG_ASAN")
TEST_WITH_TSAN = settings.flag("PYTORCH_TEST_WITH_TSAN")
TEST_WITH_UBSAN = settings.flag("PYTORCH_TEST_WITH_UBSAN")

TEST_WITH_CROSSREF = settings.flag("PYTORCH_TEST_WITH_CROSSREF")
TEST_WITH_AOT_EAGER = settings.flag("PYTORCH_TEST_WITH_AOT_EAGER")
TEST_WITH_TORCHINDUCTOR = settings.flag("PYTORCH_TEST_WITH_INDUCTOR")
TEST_WITH_TORCHDYNAMO = flag_or_default(
    "PYTORCH_TEST_WITH_DYNAMO", default=TEST_WITH_TORCHINDUCTOR or TEST_WITH_AOT_EAGER
)
