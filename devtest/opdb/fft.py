"""Discrete Fourier transforms."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import (
    FLOATS,
    FORWARD_AD,
    FORWARD_AD_INT_TO_FLOAT,
    NUMBERS_AND_BOOL,
    Make,
    defect,
    errors,
    samples,
    scipy_fft,
)
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import all_types_and, complex_types, floating_and_complex_types

_REAL = all_types_and(torch.bool)


def _transform(name: str) -> Function:
    function = getattr(scipy_fft, name)

    def one_dim(x: Any, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
        return function(x + np.float64(0), n, dim, norm)

    def several(x: Any, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
        require(x.ndim, "a dim")
        return function(
            x + np.float64(0), s, dim or ((-2, -1) if name.endswith("2") else None), norm
        )

    return one_dim if name.endswith("t") else several


def _shift(function: Function) -> Function:
    return lambda x, dim=None: function(x, dim)


def _frequencies(function: Function) -> Function:
    def ref(n: int, d: float = 1.0, **factory_kwargs: Any) -> Any:
        require(n > 0, "a positive length")
        return function(n, d)

    return ref


def _centered(window: Any, n_fft: int) -> Any:
    spare = n_fft - len(window)
    return np.pad(window, (spare // 2, spare - spare // 2))


def _stft(
    x: Any,
    n_fft: int,
    hop_length: int,
    win_length: int | None = None,
    *,
    window: Any,
    center: bool = True,
    pad_mode: Any = "reflect",
    normalized: bool = False,
    return_complex: bool,
) -> Any:
    require(return_complex and x.ndim in (1, 2) and hop_length > 0, "a signal or a batch of them")
    require(window.shape == (win_length or n_fft,), "a window of win_length")
    if center:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2,) * 2], pad_mode)
    frames = sliding_window_view(x, n_fft, -1)[..., ::hop_length, :] * _centered(window, n_fft)
    transform = np.fft.fft if frames.dtype.kind == "c" else np.fft.rfft
    return transform(frames, norm="ortho" if normalized else None).mT


def _istft(
    x: Any,
    n_fft: int,
    hop_length: int,
    *,
    window: Any,
    center: bool = True,
    normalized: bool = False,
    return_complex: bool = False,
) -> Any:
    """Overlap-add the frames, and divide by the overlap-added square of the window."""
    require(
        x.shape[-2] == (n_fft if return_complex else n_fft // 2 + 1), "a row for each frequency"
    )
    require(window.shape == (n_fft,) and 0 < hop_length <= n_fft, "frames that leave no gap")
    transform = np.fft.ifft if return_complex else np.fft.irfft
    frames = transform(x.mT, n_fft, norm="ortho" if normalized else None) * window
    places = hop_length * np.arange(x.shape[-1])[:, None] + np.arange(n_fft)
    signal = np.zeros((*x.shape[:-2], places.max() + 1), frames.dtype)
    np.add.at(signal.T, places.T, frames.T)
    signal /= np.bincount(places.ravel(), np.tile(window**2, len(places)))
    margin = n_fft // 2 if center else 0
    return signal[..., margin : signal.shape[-1] - margin]


@samples
def _one_dim_samples(make: Make) -> Iterator[Any]:
    yield make(3, 8)
    yield make(2, 7, 3), 5, 1, "ortho"
    yield make(5, 3), 8, 0, "forward"


@samples
def _several_dims_samples(make: Make) -> Iterator[Any]:
    yield make(2, 5, 4)
    yield make(5, 2, 4), (3, 7), (0, 2), "ortho"
    yield SampleInput(make(3, 6), dim=(1, 0), norm="forward")


@errors
def _transform_errors(make: Make) -> Iterator[Any]:
    yield make(2, 0), "Invalid number of data points"
    yield SampleInput(make(2, 4), norm="sideways"), "Invalid normalization mode"


@samples
def _shift_samples(make: Make) -> Iterator[Any]:
    yield make(3, 4, 5)
    yield SampleInput(make(7, 2), dim=0)
    yield SampleInput(make(3, 4, 5), dim=(0, -1))


@samples
def _frequency_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(8, **make.factory_kwargs)
    yield SampleInput(7, 0.25, **make.factory_kwargs)


def _window(make: Make, length: int) -> torch.Tensor:
    return make.constant(length, low=0.5, high=1.5, dtype=make.dtype.to_real())


@samples
def _stft_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(make(2, 19), 8, 3, window=_window(make, 8), return_complex=True)
    yield SampleInput(
        make(23),
        7,
        2,
        5,
        window=_window(make, 5),
        center=False,
        normalized=True,
        return_complex=True,
    )
    yield SampleInput(
        make(17), 6, 4, window=_window(make, 6), pad_mode="constant", return_complex=True
    )


@samples
def _istft_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(make(2, 5, 4), 8, 3, window=_window(make, 8))
    yield SampleInput(
        make(6, 5),
        6,
        2,
        window=_window(make, 6),
        center=False,
        normalized=True,
        return_complex=True,
    )


def _transforms() -> Iterator[OpInfo]:
    for kind, ending in itertools.product(
        ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"], ["", "2", "n"]
    ):
        yield OpInfo(
            f"fft.{kind}{ending}",
            _transform(kind + ending),
            dtypes=_REAL if kind in ("rfft", "ihfft") else _REAL + complex_types(),
            sample_inputs_func=_several_dims_samples if ending else _one_dim_samples,
            error_inputs_func=_transform_errors,
            check_batched_forward_grad=False,
            **FORWARD_AD_INT_TO_FLOAT,
        )


_NO_OUT: dict[str, Any] = {"supports_out": False, **FORWARD_AD}
_IGNORES_GAPS_IN_OUT = defect(
    "the negative frequencies do not reach an out= that has gaps",
    tests=["test_out"],
    match="with gaps",
    all_devices=True,
)

OPS = [
    *_transforms(),
    *(
        OpInfo(
            f"fft.{name}",
            _shift(getattr(scipy_fft, name)),
            dtypes=[*NUMBERS_AND_BOOL, torch.complex32],
            sample_inputs_func=_shift_samples,
            **_NO_OUT,
        )
        for name in ("fftshift", "ifftshift")
    ),
    *(
        OpInfo(
            f"fft.{name}",
            _frequencies(getattr(scipy_fft, name)),
            dtypes=FLOATS,
            sample_inputs_func=_frequency_samples,
            defects=defects,
            is_factory_function=True,
            supports_autograd=False,
        )
        for name, defects in [("fftfreq", [_IGNORES_GAPS_IN_OUT]), ("rfftfreq", [])]
    ),
    OpInfo(
        "stft",
        _stft,
        dtypes=floating_and_complex_types(),
        sample_inputs_func=_stft_samples,
        check_batched_forward_grad=False,
        **_NO_OUT,
    ),
    OpInfo("istft", _istft, dtypes=complex_types(), sample_inputs_func=_istft_samples, **_NO_OUT),
]
