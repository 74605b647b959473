"""Flags for the operating system, the processor, the installed packages and environment variables.

The variables are read when the first of these flags is imported. The flags only report them:
devtest does not run tests under dynamo, inductor or crossref.
"""

import importlib.util
import platform
import sys

from devtest._base import settings

IS_LINUX = sys.platform == "linux"
IS_MACOS = sys.platform == "darwin"
IS_WINDOWS = sys.platform == "win32"

_MACHINE = platform.machine().lower()
IS_ARM64 = _MACHINE in ("aarch64", "arm64")
IS_PPC = _MACHINE == "ppc64le"
IS_S390X = _MACHINE == "s390x"
IS_X86 = _MACHINE in ("amd64", "i386", "i686", "x86", "x86_64")

_JETSON_KERNELS = ("concord", "galen", "jetson", "nano", "orin", "tegra", "thor", "xavier")
IS_JETSON = IS_ARM64 and any(word in platform.release() for word in _JETSON_KERNELS)

MACOS_VERSION = float(".".join(platform.mac_ver()[0].split(".")[:2]) or -1) if IS_MACOS else -1.0
FILE_SCHEMA = "file:///" if IS_WINDOWS else "file://"
IS_FILESYSTEM_UTF8_ENCODING = sys.getfilesystemencoding() == "utf-8"
NO_MULTIPROCESSING_SPAWN = False  # Every supported platform can spawn.


def _is_installed(package: str) -> bool:
    # find_spec raises for a module that was put into sys.modules by hand, as mocks are.
    return sys.modules.get(package) is not None or importlib.util.find_spec(package) is not None


TEST_DILL = _is_installed("dill")
TEST_FAIRSEQ = _is_installed("fairseq")
TEST_NUMBA = _is_installed("numba")
TEST_NUMPY = _is_installed("numpy")
TEST_OPT_EINSUM = _is_installed("opt_einsum")
TEST_SCIPY = _is_installed("scipy")
TEST_TRANSFORMERS = _is_installed("transformers")
TEST_Z3 = _is_installed("z3")


def flag_or_default(variable: str, *, default: bool) -> bool:
    """Read an on/off variable, or return ``default`` if it is unset or empty."""
    return settings.env_flag(variable) if settings.env_text(variable) else default


IS_CI = bool(settings.env_text("CI"))
IS_FBCODE = settings.env_flag("PYTORCH_TEST_FBCODE")
IS_REMOTE_GPU = settings.env_flag("PYTORCH_TEST_REMOTE_GPU")
IS_SANDCASTLE = flag_or_default(
    "SANDCASTLE", default=settings.env_text("TW_JOB_USER") == "sandcastle"
)

TEST_WITH_SLOW = settings.env_flag(settings.SLOW_KEY)
TEST_CUDA_MEM_LEAK_CHECK = settings.env_flag(settings.LEAK_CHECK_KEY)
NOTEST_CPU = "cpu" in settings.names_in(settings.PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY)

PYTORCH_CUDA_MEMCHECK = settings.env_flag("PYTORCH_CUDA_MEMCHECK")
TEST_SKIP_CUDAGRAPH = settings.env_flag("PYTORCH_TEST_SKIP_CUDAGRAPH")
TEST_WITH_MIOPEN_SUGGEST_NHWC = settings.env_text("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"
TEST_WITH_ASAN = settings.env_flag("PYTORCH_TEST_WITH_ASAN")
TEST_WITH_DEV_DBG_ASAN = settings.env_flag("PYTORCH_TEST_WITH_DEV_DBG_ASAN")
TEST_WITH_TSAN = settings.env_flag("PYTORCH_TEST_WITH_TSAN")
TEST_WITH_UBSAN = settings.env_flag("PYTORCH_TEST_WITH_UBSAN")

TEST_WITH_CROSSREF = settings.env_flag("PYTORCH_TEST_WITH_CROSSREF")
TEST_WITH_AOT_EAGER = settings.env_flag("PYTORCH_TEST_WITH_AOT_EAGER")
TEST_WITH_TORCHINDUCTOR = settings.env_flag("PYTORCH_TEST_WITH_INDUCTOR")
TEST_WITH_TORCHDYNAMO = flag_or_default(
    "PYTORCH_TEST_WITH_DYNAMO", default=TEST_WITH_TORCHINDUCTOR or TEST_WITH_AOT_EAGER
)
