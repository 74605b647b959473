"""Flags for the operating system, the processor and the installed packages. They need no torch."""

import importlib.util
import platform
import sys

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
