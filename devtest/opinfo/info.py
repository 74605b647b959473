"""``OpInfo``: one operator, with its variants, dtypes and samples."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from devtest.core.samples import track_samples
from devtest.devices.registry import PRIVATEUSE1, privateuse1_name, type_of
from devtest.errors import UsageError
from devtest.opinfo.fields import (
    OLDER_NAMES,
    SPARSE_FLAGS,
    Dtypes,
    Function,
    OpInfoFields,
    SampleGenerator,
    translates_keywords,
)
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.creation import Device
from devtest.tensors.dtype_sets import floating_and_complex_types_and

DIFFERENTIABLE = floating_and_complex_types_and(torch.float16, torch.bfloat16, torch.complex32)
_BACKWARD_SUFFIXES = {"cuda": "IfCUDA", "rocm": "IfROCM", "mps": "IfMPS", "hpu": "IfHpu"}
_SAMPLE_MAKERS = (
    "sample_inputs_func",
    "reference_inputs_func",
    *(f"sample_inputs_{layout}_func" for layout in SPARSE_FLAGS),
)


@translates_keywords
@dataclass(eq=False, repr=False)
class OpInfo(OpInfoFields):
    """An operator, described so that one test template can serve many.

    ``name`` is the operator's path under ``torch``, unless the function is given as ``op``. The
    method, in-place and operator variants are found by that name. ``dtypes`` is required, and
    ``Declaration`` lists the other keywords.

    The methods that give samples make each one under a seed of its own (unless ``set_seed=False``
    is passed), honour ``--sample``, and let a failure name the sample. Their other keywords go to
    the function that makes the samples.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _SAMPLE_MAKERS:
            if maker := getattr(self, name):
                # Under no_grad a maker may edit, in place, a tensor that requires grad.
                maker = torch.no_grad()(maker)
                maker.owner = self  # For get_supported_dtypes, which may get the maker alone.
                setattr(self, name, maker)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(OLDER_NAMES.get(name, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.full_name!r})"

    @property
    def full_name(self) -> str:
        """The name, then the variant's name after a dot if there is one."""
        return ".".join(filter(None, (self.name, self.variant_test_name)))

    @property
    def formatted_name(self) -> str:
        """The full name as it appears in the names of tests."""
        return self.full_name.replace(".", "_")

    def get_op(self) -> Function:
        return self.op

    def get_method(self) -> Function | None:
        return self.method_variant

    def get_inplace(self) -> Function | None:
        return self.inplace_variant

    def get_operator(self) -> Function | None:
        return self.operator_variant

    def get_inplace_operator(self) -> Function | None:
        return self.inplace_operator_variant

    def get_decorators(
        self,
        test_class: str,
        test_name: str,
        device: str,
        dtype: torch.dtype | None,
        param_kwargs: dict[str, Any],
    ) -> list[Any]:
        """Return the plain decorators, and those of each rule that matches this test."""
        found = []
        for entry in self.decorators:
            if not hasattr(entry, "is_active"):
                found.append(entry)
            elif entry.is_active(test_class, test_name, device, dtype, param_kwargs):
                found += entry.decorators
        return found

    def supported_dtypes(self, device_type: str | torch.device) -> set[torch.dtype]:
        """Return the dtypes that the operator takes on a device or a device type."""
        key = _dtypes_key(device_type)
        if key == privateuse1_name() and key not in self.dtypesIf:
            key = PRIVATEUSE1
        declared: Dtypes = self.dtypesIf.get(key, self.dtypes)
        return set(declared)

    def supported_backward_dtypes(self, device_type: str | torch.device) -> set[torch.dtype]:
        """Return the dtypes in which the operator has a gradient."""
        suffix = _BACKWARD_SUFFIXES.get(_dtypes_key(device_type), "")
        declared = getattr(self, f"backward_dtypes{suffix}") if self.supports_autograd else ()
        return set(declared).intersection(DIFFERENTIABLE)

    def has_verified_dtypes(self, device_type: str | torch.device) -> bool:
        """Say whether the dtypes for a device can be trusted, or are only a guess to be probed."""
        return self.dtypes_verified_on is None or type_of(device_type) in self.dtypes_verified_on

    def supports_dtype(self, dtype: torch.dtype, device_type: str | torch.device) -> bool:
        return dtype in self.supported_dtypes(device_type)

    def supports_sparse_layout(self, layout: torch.layout) -> bool:
        return bool(getattr(self, SPARSE_FLAGS[_sparse_name(layout)]))

    def sample_inputs(
        self, device: Device, dtype: torch.dtype, requires_grad: bool = False, **kwargs: Any
    ) -> Iterator[Any]:
        """Yield a few small samples that cover the ways to call the operator.

        With ``include_conjugated_inputs=True``, conjugated samples follow.
        """
        maker = self.maker("sample_inputs_func")

        def samples(*args: Any, **options: Any) -> Iterator[SampleInput]:
            yield from maker(*args, **options)
            if options.get("include_conjugated_inputs"):
                yield from map(_conjugated, maker(*args, **options))

        return self._track("Sample", samples, device, dtype, requires_grad, **kwargs)

    def conjugate_sample_inputs(
        self, device: Device, dtype: torch.dtype, requires_grad: bool = False, **kwargs: Any
    ) -> Iterator[Any]:
        """Yield the samples with the first tensor of each as a conjugate view."""
        maker = self.maker("sample_inputs_func")

        def samples(*args: Any, **options: Any) -> Iterator[SampleInput]:
            return map(_conjugated, maker(*args, **options))

        return self._track("Sample", samples, device, dtype, requires_grad, **kwargs)

    def reference_inputs(
        self, device: Device, dtype: torch.dtype, requires_grad: bool = False, **kwargs: Any
    ) -> Iterator[Any]:
        """Yield the larger set of inputs for a comparison with ``ref``, or else the samples."""
        maker = self.reference_inputs_func or self.maker("sample_inputs_func")
        return self._track("Reference input", maker, device, dtype, requires_grad, **kwargs)

    def error_inputs(self, device: Device, **kwargs: Any) -> Iterator[Any]:
        """Yield each ``ErrorInput``, if the operator has any."""
        return self._track("Error input", self.error_inputs_func or _nothing, device, **kwargs)

    def sample_inputs_sparse(
        self,
        layout: torch.layout,
        device: Device,
        dtype: torch.dtype,
        requires_grad: bool = False,
        **kwargs: Any,
    ) -> Iterator[Any]:
        """Yield the samples that were declared for a sparse layout."""
        maker = self.maker(f"sample_inputs_{_sparse_name(layout)}_func")
        return self._track("Sample", maker, device, dtype, requires_grad, **kwargs)

    sample_inputs_sparse_coo = functools.partialmethod(sample_inputs_sparse, torch.sparse_coo)
    sample_inputs_sparse_csr = functools.partialmethod(sample_inputs_sparse, torch.sparse_csr)
    sample_inputs_sparse_csc = functools.partialmethod(sample_inputs_sparse, torch.sparse_csc)
    sample_inputs_sparse_bsr = functools.partialmethod(sample_inputs_sparse, torch.sparse_bsr)
    sample_inputs_sparse_bsc = functools.partialmethod(sample_inputs_sparse, torch.sparse_bsc)

    def error_inputs_sparse(
        self, device: Device, layout: torch.layout, **kwargs: Any
    ) -> Iterator[Any]:
        """Yield each ``ErrorInput`` for a sparse layout, if the operator supports it."""
        maker = self.error_inputs_sparse_func if self.supports_sparse_layout(layout) else None
        return self._track("Error input", maker or _nothing, device, layout, **kwargs)

    def maker(self, field: str) -> SampleGenerator:
        """Return the function in a field such as ``sample_inputs_func``, or raise."""
        maker: SampleGenerator | None = getattr(self, field)
        if maker is None:
            raise UsageError(
                f"The operator {self.full_name!r} was asked for samples, but has no {field}. "
                "Pass a function of (op_info, device, dtype, requires_grad, **kwargs)."
            )
        return maker

    def _track(
        self,
        kind: str,
        maker: SampleGenerator,
        /,
        *args: Any,
        set_seed: bool = True,
        use_subtests: bool = False,
        **kwargs: Any,
    ) -> Iterator[Any]:
        make = functools.partial(maker, self, *args, **kwargs)
        samples = track_samples(make, owner=self.full_name, kind=kind, set_seed=set_seed)
        return _with_subtests(samples) if use_subtests else samples


def _dtypes_key(device: str | torch.device) -> str:
    """Return the key under which a device's dtypes are declared."""
    name = type_of(device)
    if name == "cuda" and torch.version.hip:
        return "rocm"
    return privateuse1_name() if name == PRIVATEUSE1 else name


def _sparse_name(layout: torch.layout) -> str:
    name = str(layout).removeprefix("torch.")
    if name not in SPARSE_FLAGS:
        raise UsageError(f"{layout} is not a sparse layout. Pass one such as torch.sparse_coo.")
    return name


def _nothing(*args: Any, **kwargs: Any) -> Iterable[Any]:
    return ()


def _conjugated(sample: SampleInput) -> SampleInput:
    def conjugate(first: Any) -> Any:
        if isinstance(first, torch.Tensor):
            return first.detach().conj().requires_grad_(first.requires_grad)
        if isinstance(first, list | tuple) and first:
            return type(first)((conjugate(first[0]), *first[1:]))
        return first

    result = copy.copy(sample)
    result.input = conjugate(sample.input)
    return result


def _with_subtests(samples: Iterable[Any]) -> Iterator[tuple[Any, Function, Function]]:
    """Add the two context makers that ``use_subtests=True`` promises. Each takes the test case."""

    def subtest(sample: Any, case: Any) -> Any:
        return case.subTest(sample=sample.summary())

    for sample in samples:
        yield sample, functools.partial(subtest, sample), contextlib.nullcontext
