"""The calls by which a test file says which CI suites it belongs to."""

from typing import Protocol

BACKENDS = ("cpu", "cuda", "amd", "npu", "xpu", "mps", "hpu")
"""Each has a ``register_<backend>_ci``."""


class Registrar(Protocol):
    def __call__(
        self, est_time: float, suite: str, nightly: bool = False, disabled: str | None = None
    ) -> None: ...


def _registrar(backend: str) -> Registrar:
    def register(
        est_time: float, suite: str, nightly: bool = False, disabled: str | None = None
    ) -> None:
        """Declare that this file belongs to a suite. At run time it does nothing.

        Args:
            est_time: About how many seconds the file takes.
            suite: The suite's name.
            nightly: Whether the file is only for nightly runs.
            disabled: Why the file is left out for now.
        """

    register.__name__ = register.__qualname__ = f"register_{backend}_ci"
    return register


register_cpu_ci = _registrar("cpu")
register_cuda_ci = _registrar("cuda")
register_amd_ci = _registrar("amd")
register_npu_ci = _registrar("npu")
register_xpu_ci = _registrar("xpu")
register_mps_ci = _registrar("mps")
register_hpu_ci = _registrar("hpu")
