"""``OpInfo``: the description of one operator, with its variants, dtypes and samples."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, fields
from types import NoneType
from typing import Any, TypeVar

import torch

from devtest._base.running_test import track_samples
from devtest._compat.torch_state import privateuse1_name
from devtest.core.global_state import set_rng_seed
from devtest.devices.registry import PRIVATEUSE1, canonical_name, type_of
from devtest.errors import UsageError, suggestion
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import Defect, active_decorators
from devtest.tensors.creation import Device
from devtest.tensors.dtype_sets import checked_dtypes, double_types, floating_and_complex_types_and

Function = Callable[..., Any]
SampleGenerator = Callable[..., Iterable[Any]]
"""Called as ``generator(op_info, device, dtype, requires_grad, **kwargs)``. Yields the samples."""
Dtypes = Any
"""Given as any iterable of dtypes, and read back as a set."""
T = TypeVar("T", bound=type[Any])

DTYPES_IF = "dtypesIf"
_KEYWORD_SUFFIXES = {"cuda": "IfCUDA", "rocm": "IfROCM", "mps": "IfMPS", "hpu": "IfHpu"}
_DIFFERENTIABLE = floating_and_complex_types_and(torch.float16, torch.bfloat16, torch.complex32)
_SPARSE_FLAGS = {
    "sparse_coo": "supports_sparse",
    **{f"sparse_{kind}": f"supports_sparse_{kind}" for kind in ("csr", "csc", "bsr", "bsc")},
}
_SAMPLE_FIELDS = (
    "sample_inputs_func",
    "reference_inputs_func",
    *(f"sample_inputs_{layout}_func" for layout in _SPARSE_FLAGS),
)
# Each of these flags needs one of its prerequisites, and by default is on if one of them is.
_PREREQUISITES = {
    "supports_gradgrad": ("supports_autograd",),
    "supports_inplace_autograd": ("supports_autograd", "supports_forward_ad"),
    "check_batched_grad": ("supports_autograd", "supports_forward_ad"),
    "check_batched_gradgrad": ("supports_gradgrad",),
    "check_batched_forward_grad": ("supports_forward_ad",),
    "check_inplace_batched_forward_grad": ("check_batched_forward_grad",),
}
_OLDER_NAMES = {
    "handles_complex_extremals": "handles_complex_extremal_values",
    "promotes_integers_to_float": "promotes_int_to_float",
    "supports_tensor_out": "supports_out",
    "test_inplace_grad": "supports_inplace_autograd",
}
_BY_NAME: Any = ...  # Look the variant up by name. None means that there is no such variant.


def accepts_extra_keywords(cls: T) -> T:
    """Let a dataclass take the older names of its fields, and ``dtypesIfX`` for any device type.

    Any other unknown keyword raises ``UsageError``, with the nearest field as a suggestion.
    """
    initialize = cls.__init__
    known = {each.name for each in fields(cls)}

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **given: Any) -> None:
        for keyword in [keyword for keyword in given if keyword not in known]:
            source = f"`{keyword}` of the operator {args[0] if args else given.get('name')!r}"
            value = given.pop(keyword)
            if _OLDER_NAMES.get(keyword) in known:
                given[_OLDER_NAMES[keyword]] = value
            elif keyword.startswith(DTYPES_IF):
                device_type = keyword.removeprefix(DTYPES_IF).lower()
                canonical_name(device_type, source)  # Only a check: a vendor may register later.
                given[DTYPES_IF] = {**given.get(DTYPES_IF, {}), device_type: value}
            else:
                raise UsageError(
                    f"{source} is not a keyword of {cls.__name__}.{suggestion(keyword, known)} "
                    "For data of your own, add a field in a subclass."
                )
        initialize(self, *args, **given)

    cls.__init__ = __init__
    return cls


@accepts_extra_keywords
@dataclass(eq=False, repr=False)
class OpInfo:
    """Describes an operator, so that one test template can run on many operators.

    Pass a list of them to ``@ops``, or set it as the ``op_list`` of an ``OpSuite``. Only ``name``
    and ``dtypes`` are required, and every argument after ``ref`` is keyword-only. Each argument can
    be read back as an attribute. The names and defaults are those of torch's ``OpInfo``. Those that
    are marked "stored" have no effect in devtest, and are there for your own tests to read.

    Args:
        name: The operator's path under ``torch``, such as ``"special.xlogy"``. The function and
            its variants are looked up by this name, unless they are given.
        ref: The same function on NumPy arrays.
        variant_test_name: Distinguishes several entries that have the same ``name``.
        valid: Called with an input that ``OpSuite`` derived from a sample. Returns whether it is in
            the operator's domain.
        verify: For a result that is not unique. ``verify(result, *args, **kwargs)`` gets NumPy
            arrays, and asserts the properties of a correct result.
        is_random: Whether the operator draws from torch's random number generator.
        mutates: The names of the arguments that the operator is meant to write to.
        defects: Its known bugs, each as a ``Defect``.
        aliases: Its other names under ``torch``. They are read back as objects with ``name``,
            ``op``, ``method_variant`` and ``inplace_variant``.
        op: The function. Pass it for an operator that is not in torch.
        method_variant: The tensor method, or None if there is none.
        inplace_variant: The in-place tensor method, or None.
        operator_variant: The Python operator, such as ``operator.add``, or None.
        inplace_operator_variant: The in-place Python operator, such as ``operator.iadd``, or None.
        decorators: Decorators and ``DecorateInfo`` rules for the operator's tests. When it is read
            back, it also holds ``skips``.
        skips: More decorators and rules: by convention, the skips and expected failures.
        domain: The range ``[low, high)`` in which the input is valid. None leaves a side open.
        sample_inputs_func: Called as ``f(op_info, device, dtype, requires_grad, **kwargs)``, under
            ``no_grad``. Yields a few small ``SampleInput`` objects.
        reference_inputs_func: The same, for a larger set of inputs to compare with ``ref``.
        error_inputs_func: Called as ``f(op_info, device, **kwargs)``. Yields each ``ErrorInput``.
        sample_inputs_sparse_coo_func: Like ``sample_inputs_func``, for the COO layout.
        sample_inputs_sparse_csr_func: The same for CSR.
        sample_inputs_sparse_csc_func: The same for CSC.
        sample_inputs_sparse_bsr_func: The same for BSR.
        sample_inputs_sparse_bsc_func: The same for BSC.
        error_inputs_sparse_func: Like ``error_inputs_func``, with the layout after the device.
        dtypes: The supported dtypes, as any iterable. They are read back as a set.
        dtypes_verified_on: The device types on which the dtypes are known to be right. On other
            devices, a missing kernel is a skip and not a failure. None means every device type.
        dtypesIf: The supported dtypes by device type. Any keyword or attribute ``dtypesIfX``, such
            as ``dtypesIfCPU``, stands for ``dtypesIf["x"]``.
        dtypesIfCUDA: The dtypes on CUDA. Default: ``dtypes``.
        dtypesIfROCM: The dtypes on ROCm. Default: those on CUDA.
        dtypesIfXPU: The dtypes on XPU. Default: those on CUDA.
        dtypesIfMPS: The dtypes on MPS, from which double precision is removed. Default: ``dtypes``.
        dtypesIfHpu: The dtypes on HPU. Default: ``dtypes``.
        backward_dtypes: The dtypes that have a backward pass. Default: the forward dtypes.
        backward_dtypesIfCUDA: The same on CUDA. Default: ``backward_dtypes`` if it is given.
        backward_dtypesIfROCM: The same on ROCm. Default: those on CUDA if they are given.
        backward_dtypesIfMPS: The same on MPS. Default: ``backward_dtypes`` if it is given.
        backward_dtypesIfXPU: Stored. Default: the backward dtypes on CUDA.
        backward_dtypesIfHpu: The same on HPU. Default: ``backward_dtypes``.
        supports_out: Whether the operator takes ``out=``.
        supports_varargs: Stored. Whether a shape may be passed as separate integers.
        promotes_int_to_float: Whether integer inputs give a floating result.
        is_factory_function: Whether it creates a tensor, as ``torch.ones`` does.
        has_nondeterministic_output: Whether two equal calls may give different results.
        test_conjugated_samples: Stored. Whether to test conjugate views of the samples.
        test_neg_view: Stored. Whether to test negative views of the samples.
        supports_autograd: Whether it has a backward pass.
        supports_forward_ad: Whether it supports forward-mode differentiation.
        supports_fwgrad_bwgrad: Whether its backward pass supports forward mode too.
        supports_expanded_weight: Stored. Whether it supports per-sample gradients.
        supports_gradgrad: Whether it has a second derivative. Default: ``supports_autograd``.
        supports_inplace_autograd: Whether the in-place variant has a derivative. Default: whether
            the operator has one, in either mode.
        check_batched_grad: Stored, for ``gradcheck``. Default: as ``supports_inplace_autograd``.
        check_batched_gradgrad: Stored, for ``gradgradcheck``. Default: ``supports_gradgrad``.
        check_batched_forward_grad: Stored, for ``gradcheck``. Default: ``supports_forward_ad``.
        check_inplace_batched_forward_grad: Stored. The same for the in-place variant.
        gradcheck_wrapper: Called as ``wrapper(op, *args, **kwargs)`` in place of the operator when
            its gradient is checked, for example to keep an input symmetric.
        gradcheck_nondet_tol: Stored. The ``nondet_tol`` for ``gradcheck``.
        gradcheck_fast_mode: Stored. The ``fast_mode`` for ``gradcheck``.
        supports_sparse: Whether it takes COO tensors. Default: whether it has COO samples.
        supports_sparse_csr: The same for CSR.
        supports_sparse_csc: The same for CSC.
        supports_sparse_bsr: The same for BSR.
        supports_sparse_bsc: The same for BSC.
        supports_njt: Stored. Whether it takes nested jagged tensors.
        supports_cow_input_no_materialize_forward: Stored. Whether the forward pass leaves
            copy-on-write inputs uncopied.
        supports_cow_input_no_materialize_backward: Stored. The same for the backward pass.
        allow_cow_input_materialize_forward: Stored. The arguments that the forward pass may copy.
        allow_cow_input_materialize_backward: Stored. The same for the backward pass.
        skip_cow_input_backward: Stored. Whether to skip the copy-on-write test of the backward.
        supports_scripting: Stored. Whether ``torch.jit.script`` accepts it.
        supports_tracing: Whether it can be traced. If not, ``OpSuite`` does not compile or export
            it.
        assert_autodiffed: Stored. Whether TorchScript must differentiate it symbolically.
        assert_jit_shape_analysis: Stored. Whether TorchScript must infer its output shapes.
        autodiff_fusible_nodes: Stored. The TorchScript nodes that are expected in fusion groups.
        autodiff_nonfusible_nodes: Stored. Those expected outside. Default: ``["aten::<name>"]``.
        aten_name: Stored. Its name in ATen. Default: ``name``.
        aten_backward_name: Stored. The name in ATen of its backward.
        decomp_aten_name: Stored. The name under which its decomposition is registered.
        skip_correctness_check_compile_vs_eager: Whether ``OpSuite`` leaves out its checks of
            compiled results.

    Raises:
        UsageError: If a keyword or a name is unknown, or if two flags contradict each other.

    Example:
        >>> import numpy as np
        >>> from devtest import OpInfo, SampleInput, floating_types, make_tensor
        >>> def samples(op, device, dtype, requires_grad, **kwargs):
        ...     x = make_tensor((3, 4), device=device, dtype=dtype, requires_grad=requires_grad)
        ...     yield SampleInput(x, 1)
        >>> op = OpInfo("cumsum", np.cumsum, dtypes=floating_types(), sample_inputs_func=samples)
        >>> for sample in op.sample_inputs("cpu", torch.float32):
        ...     print(op(sample.input, *sample.args, **sample.kwargs).shape)
        torch.Size([3, 4])
    """

    name: str
    ref: Function | None = None
    _: KW_ONLY
    variant_test_name: str = ""
    valid: Function | None = None
    verify: Function | None = None
    is_random: bool = False
    mutates: Iterable[str] = ()
    defects: Iterable[Defect] = ()
    aliases: Any = None
    op: Function = _BY_NAME
    method_variant: Function | None = _BY_NAME
    inplace_variant: Function | None = _BY_NAME
    operator_variant: Function | None = _BY_NAME
    inplace_operator_variant: Function | None = _BY_NAME

    decorators: Iterable[Any] = ()
    skips: Iterable[Any] = ()

    domain: tuple[float | None, float | None] = (None, None)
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
    dtypesIf: dict[str, Dtypes] = field(default_factory=dict)
    # These live in dtypesIf. A plain default would be a class attribute, and bypass __getattr__.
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
    gradcheck_wrapper: Function = lambda op, *args, **kwargs: op(*args, **kwargs)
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
    """The flags that were left to their defaults, which ``dataclasses.replace`` recomputes."""

    _is_in_database = False
    """Whether it is in ``op_db``. It is no field, so ``dataclasses.replace`` does not copy it."""

    def __post_init__(self) -> None:
        self._resolve_variants()
        self._resolve_dtypes()
        self._resolve_flags()
        self.skips, self.defects = tuple(self.skips), tuple(self.defects)
        skips = set(map(id, self.skips))  # After dataclasses.replace, they are in both fields.
        self.decorators = (*(d for d in self.decorators if id(d) not in skips), *self.skips)
        self.aten_name = self.aten_name or self.name
        self.autodiff_fusible_nodes = self.autodiff_fusible_nodes or []
        if self.autodiff_nonfusible_nodes is None:
            self.autodiff_nonfusible_nodes = [f"aten::{self.name}"]
        for name in _SAMPLE_FIELDS:
            if generator := getattr(self, name):
                # Under no_grad, a generator may edit in place a tensor that requires grad.
                generator = torch.no_grad()(generator)
                generator.owner = self  # get_supported_dtypes may be given only the generator.
                setattr(self, name, generator)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(DTYPES_IF) and (key := name.removeprefix(DTYPES_IF).lower()):
            return self.dtypesIf.get(key, self.dtypes if key == "cpu" else None)
        return super().__getattribute__(_OLDER_NAMES.get(name, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith(DTYPES_IF) or name == DTYPES_IF:
            super().__setattr__(name, value)
        elif value is not None:  # Make a new dict, since a shallow copy shares the old one.
            key = name.removeprefix(DTYPES_IF).lower()
            self.dtypesIf = {**self.dtypesIf, key: self._as_set(value, name)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the operator."""
        return self.op(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.full_name!r})"

    @property
    def full_name(self) -> str:
        """``name``, followed by a dot and ``variant_test_name`` if there is one."""
        return ".".join(filter(None, (self.name, self.variant_test_name)))

    @property
    def formatted_name(self) -> str:
        """``full_name`` with underscores for dots, as it appears in the names of tests."""
        return self.full_name.replace(".", "_")

    def get_op(self) -> Function:
        """Return the operator's function."""
        return self.op

    def get_method(self) -> Function | None:
        """Return the tensor method, or None."""
        return self.method_variant

    def get_inplace(self) -> Function | None:
        """Return the in-place tensor method, or None."""
        return self.inplace_variant

    def get_operator(self) -> Function | None:
        """Return the Python operator, or None."""
        return self.operator_variant

    def get_inplace_operator(self) -> Function | None:
        """Return the in-place Python operator, or None."""
        return self.inplace_operator_variant

    def get_decorators(
        self,
        test_class: str,
        test_name: str,
        device: str,
        dtype: torch.dtype | None,
        param_kwargs: dict[str, Any],
    ) -> list[Any]:
        """Return the decorators for one test: the plain ones, and those of each matching rule.

        Args:
            test_class: The name of the test's class in the source.
            test_name: The name of the test in the source.
            device: The test's device type.
            dtype: The test's dtype, if it has one.
            param_kwargs: The test's arguments by name.
        """
        return active_decorators(
            self.decorators, test_class, test_name, device, dtype, param_kwargs
        )

    def supported_dtypes(self, device_type: str | torch.device) -> set[torch.dtype]:
        """Return the dtypes that the operator accepts.

        Args:
            device_type: A device or a device type.
        """
        key = _dtypes_key(device_type)
        if key == privateuse1_name() and key not in self.dtypesIf:
            key = PRIVATEUSE1
        declared: Dtypes = self.dtypesIf.get(key, self.dtypes)
        return set(declared)

    def supported_backward_dtypes(self, device_type: str | torch.device) -> set[torch.dtype]:
        """Return the dtypes in which the operator has a gradient.

        Args:
            device_type: A device or a device type.
        """
        suffix = keyword_suffix(device_type)
        declared = getattr(self, f"backward_dtypes{suffix}") if self.supports_autograd else ()
        return set(declared).intersection(_DIFFERENTIABLE)

    def has_verified_dtypes(self, device_type: str | torch.device) -> bool:
        """Return whether the declared dtypes are known to be right on a device.

        Args:
            device_type: A device or a device type.
        """
        return self.dtypes_verified_on is None or type_of(device_type) in self.dtypes_verified_on

    def supports_dtype(self, dtype: torch.dtype, device_type: str | torch.device) -> bool:
        """Return whether the operator accepts a dtype.

        Args:
            dtype: The dtype of the input.
            device_type: A device or a device type.
        """
        return dtype in self.supported_dtypes(device_type)

    def supports_sparse_layout(self, layout: torch.layout) -> bool:
        """Return whether the operator accepts a sparse layout.

        Args:
            layout: A layout such as ``torch.sparse_coo``.
        """
        return bool(getattr(self, _SPARSE_FLAGS[_sparse_name(layout)]))

    def sample_inputs(
        self, device: Device, dtype: torch.dtype, requires_grad: bool = False, **kwargs: Any
    ) -> Iterator[Any]:
        """Yield a few small samples that cover the ways to call the operator.

        Each sample is made under its own seed. A failure names the current sample, and
        ``--sample N`` reruns only that one.

        Args:
            device: The device of the tensors.
            dtype: The dtype of the tensors.
            requires_grad: Whether the floating tensors require grad.
            **kwargs: Passed on to ``sample_inputs_func``. ``set_seed=False`` turns the seeding off,
                and ``include_conjugated_inputs=True`` adds conjugated samples at the end. With
                ``use_subtests=True``, each item is ``(sample, subtest_ctx, skip_xfail_ctx)``, where
                the last two take the test case and return a context manager.
        """
        generator = self.sample_generator("sample_inputs_func")

        def samples(*args: Any, **options: Any) -> Iterator[SampleInput]:
            yield from generator(*args, **options)
            if options.get("include_conjugated_inputs"):
                yield from map(_conjugated, generator(*args, **options))

        return self._track("Sample", samples, device, dtype, requires_grad, **kwargs)

    def conjugate_sample_inputs(
        self, device: Device, dtype: torch.dtype, requires_grad: bool = False, **kwargs: Any
    ) -> Iterator[Any]:
        """Yield the samples, with the first tensor of each as a conjugate view.

        Args:
            device: The device of the tensors.
            dtype: The dtype of the tensors.
            requires_grad: Whether the floating tensors require grad.
            **kwargs: As in ``sample_inputs``.
        """
        generator = self.sample_generator("sample_inputs_func")

        def samples(*args: Any, **options: Any) -> Iterator[SampleInput]:
            return map(_conjugated, generator(*args, **options))

        return self._track("Sample", samples, device, dtype, requires_grad, **kwargs)

    def reference_inputs(
        self, device: Device, dtype: torch.dtype, requires_grad: bool = False, **kwargs: Any
    ) -> Iterator[Any]:
        """Yield the larger set of inputs to compare with ``ref``, or the samples if there is none.

        Args:
            device: The device of the tensors.
            dtype: The dtype of the tensors.
            requires_grad: Whether the floating tensors require grad.
            **kwargs: As in ``sample_inputs``.
        """
        generator = self.reference_inputs_func or self.sample_generator("sample_inputs_func")
        return self._track("Reference input", generator, device, dtype, requires_grad, **kwargs)

    def error_inputs(self, device: Device, **kwargs: Any) -> Iterator[Any]:
        """Yield each ``ErrorInput``, if the operator has any.

        Args:
            device: The device of the tensors.
            **kwargs: Passed on to ``error_inputs_func``.
        """
        return self._track("Error input", self.error_inputs_func, device, **kwargs)

    def sample_inputs_sparse(
        self,
        layout: torch.layout,
        device: Device,
        dtype: torch.dtype,
        requires_grad: bool = False,
        **kwargs: Any,
    ) -> Iterator[Any]:
        """Yield the samples that were declared for a sparse layout.

        ``sample_inputs_sparse_coo`` and the like are this method with the layout filled in.

        Args:
            layout: A layout such as ``torch.sparse_coo``.
            device: The device of the tensors.
            dtype: The dtype of the tensors.
            requires_grad: Whether the floating tensors require grad.
            **kwargs: As in ``sample_inputs``.
        """
        generator = self.sample_generator(f"sample_inputs_{_sparse_name(layout)}_func")
        return self._track("Sample", generator, device, dtype, requires_grad, **kwargs)

    sample_inputs_sparse_coo = functools.partialmethod(sample_inputs_sparse, torch.sparse_coo)
    sample_inputs_sparse_csr = functools.partialmethod(sample_inputs_sparse, torch.sparse_csr)
    sample_inputs_sparse_csc = functools.partialmethod(sample_inputs_sparse, torch.sparse_csc)
    sample_inputs_sparse_bsr = functools.partialmethod(sample_inputs_sparse, torch.sparse_bsr)
    sample_inputs_sparse_bsc = functools.partialmethod(sample_inputs_sparse, torch.sparse_bsc)

    def error_inputs_sparse(
        self, device: Device, layout: torch.layout, **kwargs: Any
    ) -> Iterator[Any]:
        """Yield each ``ErrorInput`` for a sparse layout, if the operator supports that layout.

        Args:
            device: The device of the tensors.
            layout: A layout such as ``torch.sparse_coo``.
            **kwargs: Passed on to ``error_inputs_sparse_func``.
        """
        generator = self.error_inputs_sparse_func if self.supports_sparse_layout(layout) else None
        return self._track("Error input", generator, device, layout, **kwargs)

    def sample_generator(self, field: str) -> SampleGenerator:
        """Return the function in a field, or raise ``UsageError`` if there is none.

        Args:
            field: The name of the field, such as ``"sample_inputs_func"``.
        """
        generator: SampleGenerator | None = getattr(self, field)
        if generator is None:
            raise UsageError(
                f"The operator {self.full_name!r} was asked for samples, but has no {field}. "
                "Pass a function of (op_info, device, dtype, requires_grad, **kwargs)."
            )
        return generator

    def _track(
        self,
        kind: str,
        generator: SampleGenerator | None,
        /,
        *args: Any,
        set_seed: bool = True,
        use_subtests: bool = False,
        **kwargs: Any,
    ) -> Iterator[Any]:
        """Run a generator, if any, with seeding and ``--sample``.

        ``kind`` is what a failure calls one of its items.
        """
        make = functools.partial(generator, self, *args, **kwargs) if generator else lambda: ()
        seed = set_rng_seed if set_seed else None
        samples = track_samples(make, owner=self.full_name, kind=kind, seed=seed)
        return _with_subtests(samples) if use_subtests else samples

    def _as_set(self, dtypes: Dtypes, keyword: str) -> set[torch.dtype]:
        return set(checked_dtypes(dtypes, f"`{keyword}` of the operator {self.name!r}"))

    def _resolve_variants(self) -> None:
        if self.op is _BY_NAME or self.op is None:
            self.op = _find_in_torch(self.name)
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

    def _resolve_dtypes(self) -> None:
        """Turn each field of dtypes into a set, and fill in the defaults that ``OpInfo`` lists."""
        self.dtypes = dtypes = self._as_set(self.dtypes, "dtypes")
        given = {
            key: self._as_set(value, DTYPES_IF)
            for key, value in self.dtypesIf.items()
            if value is not None
        }
        cuda = given.get("cuda", dtypes)
        self.dtypesIf = {"cuda": cuda, "rocm": cuda, "xpu": cuda, "hpu": dtypes, **given}
        self.dtypesIf["mps"] = given.get("mps", dtypes).difference(double_types())

        def resolve(keyword: str, *defaults: Dtypes) -> None:
            first = next(d for d in (getattr(self, keyword), *defaults) if d is not None)
            setattr(self, keyword, self._as_set(first, keyword))

        backward = self.backward_dtypes
        if backward is not None:
            backward = self._as_set(backward, "backward_dtypes")
        declared_for_cuda = self.backward_dtypesIfCUDA is not None or backward is not None
        resolve("backward_dtypesIfCUDA", backward, cuda)
        rocm = self.backward_dtypesIfCUDA if declared_for_cuda else self.dtypesIfROCM
        resolve("backward_dtypesIfROCM", rocm)
        resolve("backward_dtypesIfXPU", self.backward_dtypesIfCUDA)
        resolve("backward_dtypesIfHpu", backward, dtypes)
        resolve("backward_dtypesIfMPS", backward, self.dtypesIfMPS)
        self.backward_dtypesIfMPS.difference_update(double_types())
        self.backward_dtypes = dtypes if backward is None else backward

    def _resolve_flags(self) -> None:
        """Derive each flag that was left out from the flags and the samples that it needs."""
        earlier, self._implied = self._implied, {}
        for flag, needs in _PREREQUISITES.items():
            possible = any(getattr(self, need) for need in needs)
            if getattr(self, flag) in (None, earlier.get(flag)):
                setattr(self, flag, self._implied.setdefault(flag, possible))
            elif getattr(self, flag) and not possible:
                raise UsageError(
                    f"The operator {self.name!r} sets {flag}, which needs {' or '.join(needs)}. "
                    f"Enable that, or leave {flag} out."
                )
        for layout, flag in _SPARSE_FLAGS.items():
            if getattr(self, flag) is None:
                setattr(self, flag, getattr(self, f"sample_inputs_{layout}_func") is not None)


class AliasInfo:
    """Another name of an operator, with the variants that have that name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.op = _find_in_torch(name)
        self.method_variant = _tensor_method(name)
        self.inplace_variant = _tensor_method(f"{name}_")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)


def _find_in_torch(name: str) -> Any:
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


def _dtypes_key(device: str | torch.device) -> str:
    """Return the key under which a device's dtypes are declared."""
    name = type_of(device)
    if name == "cuda" and torch.version.hip:
        return "rocm"
    return privateuse1_name() if name == PRIVATEUSE1 else name


def keyword_suffix(device: str | torch.device) -> str:
    """Return ``"IfCUDA"`` or the like, if a device has its own ``backward_dtypes`` keyword."""
    return _KEYWORD_SUFFIXES.get(_dtypes_key(device), "")


def _sparse_name(layout: torch.layout) -> str:
    name = str(layout).removeprefix("torch.")
    if name not in _SPARSE_FLAGS:
        raise UsageError(f"{layout} is not a sparse layout. Pass one such as torch.sparse_coo.")
    return name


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
    """Yield each sample with the two functions that ``use_subtests=True`` adds."""

    def subtest(sample: Any, case: Any) -> Any:
        return case.subTest(sample=sample.summary())

    for sample in samples:
        yield sample, functools.partial(subtest, sample), contextlib.nullcontext
