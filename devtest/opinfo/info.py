"""``OpInfo``: one operator, with its variants, dtypes and samples."""

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from types import NoneType
from typing import Any, TypeVar

import torch

from devtest._base.running_test import track_samples
from devtest.core.global_state import set_rng_seed
from devtest.devices.registry import PRIVATEUSE1, canonical_name, privateuse1_name, type_of
from devtest.errors import UsageError, suggestion
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import Defect
from devtest.tensors.creation import Device
from devtest.tensors.dtype_sets import checked_dtypes, double_types, floating_and_complex_types_and

Function = Callable[..., Any]
SampleGenerator = Callable[..., Iterable[Any]]
"""Called as ``maker(op_info, device, dtype, requires_grad, **kwargs)``; gives the samples."""
Dtypes = Any
"""Given as any iterable of dtypes, and read back as a set."""

DTYPES_IF = "dtypesIf"
SPARSE_FLAGS = {
    "sparse_coo": "supports_sparse",
    **{f"sparse_{kind}": f"supports_sparse_{kind}" for kind in ("csr", "csc", "bsr", "bsc")},
}

_BY_NAME: Any = ...  # None would say that there is no such variant.
_ANY_AUTOGRAD = ("supports_autograd", "supports_forward_ad")
# Each flag defaults to whether one of the others is on, and makes no sense otherwise.
_REFINES = {
    "supports_gradgrad": ("supports_autograd",),
    "supports_inplace_autograd": _ANY_AUTOGRAD,
    "check_batched_grad": _ANY_AUTOGRAD,
    "check_batched_gradgrad": ("supports_gradgrad",),
    "check_batched_forward_grad": ("supports_forward_ad",),
    "check_inplace_batched_forward_grad": ("check_batched_forward_grad",),
}


def _call(op: Function, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def find_in_torch(name: str) -> Any:
    """Return ``torch.special.xlogy`` for ``"special.xlogy"``, or raise."""
    found: Any = torch
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(
                f"There is no torch.{name}.{suggestion(part, dir(found))} "
                "For an operator from elsewhere, pass the function as op=."
            )
        found = getattr(found, part)
    return found


def _tensor_method(name: str) -> Function | None:
    found = getattr(torch.Tensor, name, None)
    return found if callable(found) else None


class AliasInfo:
    """Another name of an operator, with the variants that go by that name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.op = find_in_torch(name)
        self.method_variant = _tensor_method(name)
        self.inplace_variant = _tensor_method(f"{name}_")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)


@dataclass(eq=False, repr=False)
class OpInfoFields:
    """The fields of an ``OpInfo``."""

    name: str
    ref: Function | None = None
    """The same function on NumPy arrays."""
    _: KW_ONLY
    variant_test_name: str = ""
    """Tells apart several entries with one name."""
    valid: Function | None = None
    """Given the arguments, with their tensors, whether a derived input lies in the domain."""
    verify: Function | None = None
    """``verify(result, *args, **kwargs)`` asserts, on NumPy arrays, what defines a right result."""
    is_random: bool = False
    """Whether it draws from torch's generator."""
    mutates: Iterable[str] = ()
    """The names of the arguments that it is meant to write to."""
    defects: Iterable[Defect] = ()
    """The faults that it is known to have."""
    aliases: Any = None
    """Given as names, and read back as a tuple of ``AliasInfo``."""
    op: Function = _BY_NAME
    method_variant: Function | None = _BY_NAME
    inplace_variant: Function | None = _BY_NAME
    operator_variant: Function | None = _BY_NAME
    inplace_operator_variant: Function | None = _BY_NAME

    decorators: Iterable[Any] = ()
    """Decorators and rules for the operator's tests. Read back, it ends with ``skips``."""
    skips: Iterable[Any] = ()

    domain: tuple[float | None, float | None] = (None, None)
    """The ``[low, high)`` within which the input is valid."""
    sample_inputs_func: SampleGenerator | None = None
    reference_inputs_func: SampleGenerator | None = None
    error_inputs_func: SampleGenerator | None = None
    sample_inputs_sparse_coo_func: SampleGenerator | None = None
    sample_inputs_sparse_csr_func: SampleGenerator | None = None
    sample_inputs_sparse_csc_func: SampleGenerator | None = None
    sample_inputs_sparse_bsr_func: SampleGenerator | None = None
    sample_inputs_sparse_bsc_func: SampleGenerator | None = None
    error_inputs_sparse_func: SampleGenerator | None = None

    dtypes: Dtypes = None
    dtypes_verified_on: Iterable[str] | None = None
    """The device types on which the dtypes have been tried. None vouches for every list."""
    dtypesIf: dict[str, Dtypes] = field(default_factory=dict)
    """The dtypes by device type. Any attribute ``dtypesIfX`` stands for ``dtypesIf["x"]``."""
    # A plain default would be a class attribute, and hide these from __getattr__.
    dtypesIfCUDA: Dtypes = field(default_factory=NoneType)
    dtypesIfROCM: Dtypes = field(default_factory=NoneType)
    dtypesIfXPU: Dtypes = field(default_factory=NoneType)
    dtypesIfMPS: Dtypes = field(default_factory=NoneType)
    dtypesIfHpu: Dtypes = field(default_factory=NoneType)
    backward_dtypes: Dtypes = None
    backward_dtypesIfCUDA: Dtypes = None
    backward_dtypesIfROCM: Dtypes = None
    backward_dtypesIfMPS: Dtypes = None
    backward_dtypesIfXPU: Dtypes = None
    backward_dtypesIfHpu: Dtypes = None

    supports_out: bool = True
    supports_varargs: bool = False
    promotes_int_to_float: bool = False
    is_factory_function: bool = False
    has_nondeterministic_output: bool = False
    test_conjugated_samples: bool = True
    test_neg_view: bool = True

    supports_autograd: bool = True
    supports_forward_ad: bool = False
    supports_fwgrad_bwgrad: bool = False
    supports_expanded_weight: bool = False
    supports_gradgrad: bool | None = None
    supports_inplace_autograd: bool | None = None
    check_batched_grad: bool | None = None
    check_batched_gradgrad: bool | None = None
    check_batched_forward_grad: bool | None = None
    check_inplace_batched_forward_grad: bool | None = None
    gradcheck_wrapper: Function = _call
    gradcheck_nondet_tol: float = 0.0
    gradcheck_fast_mode: bool | None = None

    supports_sparse: bool | None = None
    supports_sparse_csr: bool | None = None
    supports_sparse_csc: bool | None = None
    supports_sparse_bsr: bool | None = None
    supports_sparse_bsc: bool | None = None
    supports_njt: bool | None = False

    # For tests of copy-on-write, TorchScript, decompositions and the compiler.
    supports_cow_input_no_materialize_forward: bool = True
    supports_cow_input_no_materialize_backward: bool = True
    allow_cow_input_materialize_forward: list[int | str] | None = None
    allow_cow_input_materialize_backward: list[int | str] | None = None
    skip_cow_input_backward: bool = False
    supports_scripting: bool = True
    supports_tracing: bool = True
    assert_autodiffed: bool = False
    assert_jit_shape_analysis: bool = False
    autodiff_fusible_nodes: list[str] | None = None
    autodiff_nonfusible_nodes: list[str] | None = None
    aten_name: str | None = None
    aten_backward_name: str | None = None
    decomp_aten_name: str | None = None
    skip_correctness_check_compile_vs_eager: bool = False

    _implied: dict[str, bool] = field(default_factory=dict)
    """The flags that were left to their defaults, which ``dataclasses.replace`` works out anew."""

    def __post_init__(self) -> None:
        self._settle_variants()
        self._settle_dtypes()
        self._settle_flags()
        self.skips, self.defects = tuple(self.skips), tuple(self.defects)
        skips = set(map(id, self.skips))  # After dataclasses.replace, they are in both fields.
        self.decorators = (*(d for d in self.decorators if id(d) not in skips), *self.skips)
        self.aten_name = self.aten_name or self.name
        self.autodiff_fusible_nodes = self.autodiff_fusible_nodes or []
        if self.autodiff_nonfusible_nodes is None:
            self.autodiff_nonfusible_nodes = [f"aten::{self.name}"]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(DTYPES_IF) and (key := name.removeprefix(DTYPES_IF).lower()):
            return self.dtypesIf.get(key, self.dtypes if key == "cpu" else None)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith(DTYPES_IF) or name == DTYPES_IF:
            super().__setattr__(name, value)
        elif value is not None:  # A new dict, since a shallow copy shares the old one.
            key = name.removeprefix(DTYPES_IF).lower()
            self.dtypesIf = {**self.dtypesIf, key: self._as_set(value, name)}

    def _as_set(self, dtypes: Dtypes, keyword: str) -> set[torch.dtype]:
        return set(checked_dtypes(dtypes, f"`{keyword}` of the operator {self.name!r}"))

    def _settle_variants(self) -> None:
        if self.op is _BY_NAME or self.op is None:
            self.op = find_in_torch(self.name)
        if self.method_variant is _BY_NAME:
            self.method_variant = _tensor_method(self.name)
        if self.inplace_variant is _BY_NAME:
            self.inplace_variant = _tensor_method(f"{self.name}_")
        if self.operator_variant is _BY_NAME:
            self.operator_variant = getattr(operator, self.name, None)
        if self.inplace_operator_variant is _BY_NAME:
            found = getattr(operator, f"i{self.name}", None)
            self.inplace_operator_variant = found if self.inplace_variant else None
        aliases = (self.aliases,) if isinstance(self.aliases, str) else self.aliases or ()
        self.aliases = tuple(AliasInfo(a) if isinstance(a, str) else a for a in aliases)

    def _settle_dtypes(self) -> None:
        self.dtypes = dtypes = self._as_set(self.dtypes, "dtypes")
        given = {
            key: self._as_set(value, DTYPES_IF)
            for key, value in self.dtypesIf.items()
            if value is not None
        }
        cuda = given.get("cuda", dtypes)
        self.dtypesIf = {"cuda": cuda, "rocm": cuda, "xpu": cuda, "hpu": dtypes, **given}
        self.dtypesIf["mps"] = given.get("mps", dtypes).difference(double_types())

        def settle(keyword: str, *fallbacks: Dtypes) -> None:
            first = next(d for d in (getattr(self, keyword), *fallbacks) if d is not None)
            setattr(self, keyword, self._as_set(first, keyword))

        backward = self.backward_dtypes
        if backward is not None:
            backward = self._as_set(backward, "backward_dtypes")
        declared_for_cuda = self.backward_dtypesIfCUDA is not None or backward is not None
        settle("backward_dtypesIfCUDA", backward, cuda)
        rocm = self.backward_dtypesIfCUDA if declared_for_cuda else self.dtypesIfROCM
        settle("backward_dtypesIfROCM", rocm)
        settle("backward_dtypesIfXPU", self.backward_dtypesIfCUDA)
        settle("backward_dtypesIfHpu", backward, dtypes)
        settle("backward_dtypesIfMPS", backward, self.dtypesIfMPS)
        self.backward_dtypesIfMPS.difference_update(double_types())
        self.backward_dtypes = dtypes if backward is None else backward

    def _settle_flags(self) -> None:
        earlier, self._implied = self._implied, {}
        for flag, needs in _REFINES.items():
            possible = any(getattr(self, need) for need in needs)
            if getattr(self, flag) in (None, earlier.get(flag)):
                setattr(self, flag, self._implied.setdefault(flag, possible))
            elif getattr(self, flag) and not possible:
                raise UsageError(
                    f"The operator {self.name!r} sets {flag}, which needs {' or '.join(needs)}. "
                    f"Switch that on, or leave {flag} out."
                )
        for layout, flag in SPARSE_FLAGS.items():
            if getattr(self, flag) is None:
                setattr(self, flag, getattr(self, f"sample_inputs_{layout}_func") is not None)


T = TypeVar("T", bound=type[OpInfoFields])

OLDER_NAMES = {
    "handles_complex_extremals": "handles_complex_extremal_values",
    "promotes_integers_to_float": "promotes_int_to_float",
    "supports_tensor_out": "supports_out",
    "test_inplace_grad": "supports_inplace_autograd",
}


def accepts_extra_keywords(cls: T) -> T:
    """Let a dataclass take the older names of its fields, and ``dtypesIfX`` for any device type."""
    initialise = cls.__init__
    fields = {field.name for field in dataclasses.fields(cls)}

    @functools.wraps(initialise)
    def __init__(self: OpInfoFields, *args: Any, **given: Any) -> None:
        for keyword in [keyword for keyword in given if keyword not in fields]:
            source = f"`{keyword}` of the operator {args[0] if args else given.get('name')!r}"
            value = given.pop(keyword)
            if OLDER_NAMES.get(keyword) in fields:
                given[OLDER_NAMES[keyword]] = value
            elif keyword.startswith(DTYPES_IF):
                device_type = keyword.removeprefix(DTYPES_IF).lower()
                canonical_name(device_type, source)  # Only a check: a vendor may register later.
                given[DTYPES_IF] = {**given.get(DTYPES_IF, {}), device_type: value}
            else:
                raise UsageError(
                    f"{source} is not a keyword of {cls.__name__}.{suggestion(keyword, fields)} "
                    "For data of your own, add a field in a subclass."
                )
        initialise(self, *args, **given)

    cls.__init__ = __init__  # type: ignore[method-assign]
    return cls


DIFFERENTIABLE = floating_and_complex_types_and(torch.float16, torch.bfloat16, torch.complex32)
_BACKWARD_SUFFIXES = {"cuda": "IfCUDA", "rocm": "IfROCM", "mps": "IfMPS", "hpu": "IfHpu"}
_SAMPLE_MAKERS = (
    "sample_inputs_func",
    "reference_inputs_func",
    *(f"sample_inputs_{layout}_func" for layout in SPARSE_FLAGS),
)


@accepts_extra_keywords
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
        seed = set_rng_seed if set_seed else None
        samples = track_samples(make, owner=self.full_name, kind=kind, seed=seed)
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
