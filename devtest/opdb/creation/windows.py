"""The window functions of signal processing."""

from collections.abc import Iterator
from typing import Any

from devtest.opdb.creation.defaults import factory, is_small_enough
from devtest.opdb.shorthand import Make, errors, samples, scipy_signal
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import floating_types


@errors
def _errors(make: Make) -> Iterator[Any]:
    keywords = next(iter(make.op.sample_inputs(make.device, make.dtype))).kwargs
    yield SampleInput(-1, **keywords), "requires non-negative window length", ValueError


def _window(name: str, **parameters: Any) -> OpInfo:
    """Describe a window, with its ``parameters`` in the order in which SciPy takes them."""

    def ref(M: int, *, sym: bool = True, dtype: Any, device: Any, **given: Any) -> Any:
        spec = (name, *(given[key] for key in parameters))
        return scipy_signal.get_window(spec, M, fftbins=not sym).astype(dtype)

    def write(make: Make) -> Iterator[Any]:
        for length, sym in ((19, True), (12, False), (1, True)):
            yield SampleInput(length, sym=sym, **parameters, **make.factory_kwargs)

    return factory(
        f"signal.windows.{name}",
        ref,
        samples(write),
        dtypes=floating_types(),
        valid=lambda M, **keywords: M > 0 and is_small_enough(M),
        error_inputs_func=_errors,
        supports_out=False,
    )


OPS = [
    *map(_window, ("bartlett", "blackman", "cosine", "hamming", "hann", "nuttall")),
    _window("exponential", center=None, tau=3.0),
    _window("gaussian", std=2.5),
    _window("general_cosine", a=[0.5, 0.375, 0.125]),
    _window("general_hamming", alpha=0.625),
    _window("kaiser", beta=8.0),
]
