"""The ``OptimizerInfo`` entries for torch's own optimizers. ``updates`` has their references."""

import inspect
import unittest
from collections.abc import Sequence
from typing import Any

import torch
from torch import optim

from devtest._compat.torch_optim import supports_capturable
from devtest.core.equality import tol, toleranceOverride
from devtest.core.marks import Function
from devtest.devices.registry import type_of
from devtest.nninfo.optimizer_info import ErrorOptimizerInput, OptimizerInfo, OptimizerInput
from devtest.opdb.shorthand import FLOATS, defect
from devtest.opinfo.skips import DecorateInfo
from devtest.optimdb import updates

Keywords = dict[str, Any]


def _entry(
    optim_cls: type[optim.Optimizer],
    ref: Function,
    settings: Sequence[Keywords],
    invalid: Sequence[tuple[Keywords, str]] = (),
    **options: Any,
) -> OptimizerInfo:
    """Describe an optimizer by the keywords to try beside its defaults, and those it must refuse.

    One of the ``settings`` is also tried with a tensor as the learning rate: the last one with
    ``capturable`` if the optimizer has that, and otherwise the first.
    """

    def inputs(
        device: str | torch.device, dtype: torch.dtype | None = None
    ) -> list[OptimizerInput]:
        found = [{}, *settings]
        if options.get("has_capturable_arg") and supports_capturable(type_of(device)):
            captured = settings[-1] | {"capturable": True}
            found += [captured, captured | {"lr": torch.tensor(0.01)}]
        elif not options.get("has_capturable_arg"):
            found.append(settings[0] | {"lr": torch.tensor(settings[0]["lr"])})
        eps = inspect.signature(optim_cls).parameters.get("eps")
        if dtype is torch.float16 and eps and isinstance(eps.default, float):
            found = [{"eps": 0.1} | x for x in found]  # The default underflows.
        return [OptimizerInput(None, dict(x), ", ".join(x) or "default") for x in found]

    def error_inputs(device: str | torch.device, dtype: torch.dtype) -> list[ErrorOptimizerInput]:
        parameter = torch.nn.Parameter(torch.ones(1, 1, device=device, dtype=dtype))
        twice = [{"params": [parameter]}, {"params": [parameter]}]
        cases = [
            (parameter, {}, TypeError, "should be an iterable of Tensors"),
            (twice, {}, ValueError, "appear in more than one parameter group"),
            (None, {"lr": -0.1}, ValueError, "[Ll]earning rate"),
            *((None, kwargs, ValueError, pattern) for kwargs, pattern in invalid),
        ]
        return [
            ErrorOptimizerInput(
                OptimizerInput(params, dict(kwargs), pattern), error_type=kind, error_regex=pattern
            )
            for params, kwargs, kind, pattern in cases
        ]

    return OptimizerInfo(
        optim_cls,
        optim_inputs_func=inputs,
        optim_error_inputs_func=error_inputs,
        ref=ref,
        check_dtypes=FLOATS,
        **options,
    )


def _skips(reason: str, *names: str) -> list[DecorateInfo]:
    """Return rules that skip tests of PyTorch's ``test_optim.py``."""
    return [DecorateInfo(unittest.skip(reason), "TestOptimRenewed", name) for name in names]


def _fused_on(*device_types: str) -> Keywords:
    # A fused step rounds to 16 bits once, and a plain one after each operator.
    looser = toleranceOverride(dict.fromkeys([torch.float16, torch.bfloat16], tol(5e-3, 5e-3)))
    return {
        "decorators": [DecorateInfo(looser, "TestOptimRenewed", "test_fused_matches_forloop")],
        "supported_impls": ("foreach", "differentiable", "fused"),
        "not_og_supported_flags": ("foreach", "differentiable", "fused", "maximize", "capturable"),
        "supports_fused_on": device_types,
    }


_DECAY: Keywords = {"lr": 0.1, "weight_decay": 0.3}
_MAXIMIZE: Keywords = {"weight_decay": 0.1, "maximize": True}
_DECOUPLED: Keywords = _DECAY | {"decoupled_weight_decay": True}
_BETAS: Keywords = {"lr": 0.01, "betas": (0.7, 0.9), "eps": 0.1}
_ADAM = [{"lr": 0.01}, _DECAY, _MAXIMIZE, _BETAS]
_AMSGRAD: Keywords = {"betas": (0.8, 0.6), "weight_decay": 0.1, "amsgrad": True}
_BAD_BETA = [({"betas": (1.0, 0.5)}, "Invalid beta parameter at index 0")]
_BAD_DECAY = [({"weight_decay": -1}, "weight.decay")]

optim_db: list[OptimizerInfo] = [
    _entry(
        optim.Adadelta,
        updates.adadelta,
        [_DECAY, {"maximize": True}, _MAXIMIZE, {"rho": 0.6, "eps": 0.01}],
        [({"rho": 1.5}, "Invalid rho value")],
        has_capturable_arg=True,
    ),
    _entry(
        optim.Adafactor,
        updates.adafactor,
        [_DECAY, _MAXIMIZE, {"lr": 0.5, "beta2_decay": -0.4}, {"eps": (1e-3, 0.1), "d": 1.5}],
        [({"d": 0.5}, "Clipping threshold d should be >= 1")],
        supported_impls=("foreach",),
        not_og_supported_flags=("foreach",),
        supports_complex=False,
    ),
    _entry(
        optim.Adagrad,
        updates.adagrad,
        [
            {"lr": 0.1, "lr_decay": 0.5},
            *(_DECAY, {"maximize": True}, _MAXIMIZE),
            {"initial_accumulator_value": 0.5, "eps": 0.1},
        ],
        [({"lr_decay": -1}, "Invalid lr_decay value")],
        supports_sparse=True,
        metadata_for_sparse=({"lr": 0.1, "weight_decay": 0, "lr_decay": 0}, []),
        **_fused_on("cpu", "cuda", "xpu"),
    ),
    _entry(
        optim.Adam,
        updates.adam,
        [*_ADAM, _DECOUPLED, _AMSGRAD],
        _BAD_BETA + _BAD_DECAY,
        has_capturable_arg=True,
        **_fused_on("cpu", "cuda", "xpu", "mps"),
    ),
    _entry(optim.Adamax, updates.adamax, _ADAM, _BAD_BETA, has_capturable_arg=True),
    _entry(
        optim.AdamW,
        updates.adamw,
        [*_ADAM, _AMSGRAD],
        _BAD_BETA + _BAD_DECAY,
        has_capturable_arg=True,
        **_fused_on("cpu", "cuda", "mps"),
    ),
    _entry(
        optim.ASGD,
        updates.asgd,
        [
            {"lr": 0.05, "weight_decay": 0.3},
            {"maximize": True},
            _MAXIMIZE,
            {"lambd": 2.0, "alpha": 0.6, "t0": 2},
        ],
        _BAD_DECAY,
        skips=_skips("lambd shrinks the parameters", "test_step_is_noop_for_zero_grads"),
        has_capturable_arg=True,
        update_dtype=torch.float32,
    ),
    _entry(
        optim.LBFGS,
        updates.lbfgs,
        [
            {"lr": 0.5},
            {"lr": 0.3, "max_iter": 4, "history_size": 2},
            {"tolerance_grad": 1e-5, "max_iter": 5, "max_eval": 3},
            {"line_search_fn": "strong_wolfe", "max_iter": 1, "max_eval": 25},
        ],
        supported_impls=(),
        step_requires_closure=True,
        supports_param_groups=False,
        supports_multiple_devices=False,
        skips=_skips(
            "LBFGS has only one group of parameters",
            "test_param_groups_lr",
            "test_param_groups_weight_decay",
            "test_param_group_with_lrscheduler_goes_right_direction",
        ),
        slack=4,  # Its curvature comes from the differences of gradients.
    ),
    _entry(
        optim.Muon,
        updates.muon,
        [
            _DECAY,
            {"momentum": 0.6, "nesterov": False},
            {"ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"},
            {"ns_coefficients": (1.875, -1.25, 0.375), "momentum": 0.5},
        ],
        [({"adjust_lr_fn": "other"}, "not supported")],
        supported_impls=(),
        not_og_supported_flags=(),
        supports_complex=False,
        update_dtype=torch.bfloat16,
        slack=4,  # The Newton-Schulz polynomial is steep.
        needs_matrices=True,
        defects=[
            defect(
                "without Nesterov momentum, Muon normalizes its bfloat16 momentum buffer in place",
                all_devices=True,
                dtypes=[torch.bfloat16],
                when=lambda params, nesterov=True, **others: not nesterov,
            )
        ],
    ),
    _entry(
        optim.NAdam,
        updates.nadam,
        [*_ADAM, _DECOUPLED, _BETAS | {"momentum_decay": 2.0}],
        [*_BAD_BETA, ({"momentum_decay": -1}, "Invalid momentum_decay value")],
        has_capturable_arg=True,
        update_dtype=torch.float32,
    ),
    _entry(optim.RAdam, updates.radam, [_DECOUPLED, *_ADAM], _BAD_BETA, has_capturable_arg=True),
    _entry(
        optim.RMSprop,
        updates.rmsprop,
        [
            *(_DECAY, {"maximize": True}, _MAXIMIZE | {"momentum": 0.5}),
            {"alpha": 0.9, "eps": 0.1},
            {"alpha": 0.9, "centered": True, "momentum": 0.3, "weight_decay": 0.1},
        ],
        [({"momentum": -1}, "Invalid momentum value")],
        has_capturable_arg=True,
    ),
    _entry(
        optim.Rprop,
        updates.rprop,
        [{"lr": 0.1}, {"maximize": True}, {"etas": (0.3, 1.6), "step_sizes": (2e-3, 0.03)}],
        [({"etas": (1.5, 0.5)}, "Invalid eta values")],
        has_capturable_arg=True,
    ),
    _entry(
        optim.SGD,
        updates.sgd,
        [
            *({"lr": 0.01}, _DECAY, _MAXIMIZE, {"momentum": 0.9, "maximize": True}),
            {"lr": 0.01, "momentum": 0.6, "dampening": 0.4},
            {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.3},
        ],
        [({"nesterov": True}, "Nesterov momentum requires a momentum and zero dampening")],
        supports_sparse=True,
        metadata_for_sparse=(
            {"lr": 4.8e-3, "maximize": False, "momentum": 0, "nesterov": False, "weight_decay": 0},
            [],
        ),
        defects=[
            defect(
                "in 16 bits, fused SGD updates only the elements after the last full vector",
                tests=["test_fused"],
                dtypes=[torch.float16, torch.bfloat16],
            ),
            defect(
                "sparse float16 tensors cannot be added, so there is no momentum for them",
                tests=["test_sparse"],
                dtypes=[torch.float16],
                match="not implemented for 'Half'",
            ),
        ],
        **_fused_on("cpu", "cuda", "xpu", "mps"),
    ),
    _entry(
        optim.SparseAdam,
        updates.sparse_adam,
        [{"lr": 0.01}, {"maximize": True}, _BETAS],
        _BAD_BETA,
        supported_impls=(),
        only_supports_sparse_grads=True,
        metadata_for_sparse=({"lr": 0.04, "betas": (0.9, 0.999), "eps": 1e-8}, []),
        skips=_skips("the test has dense gradients", "test_can_load_older_state_dict"),
        supports_complex=False,
    ),
]
