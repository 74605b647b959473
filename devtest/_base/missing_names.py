"""The errors for a name that ``devtest`` lacks or cannot load, with what to use instead."""

import sys
from collections.abc import Sequence
from types import FrameType

from devtest.errors import suggestion

_TORCH_FRAMEWORK = "torch.testing._internal"

_ADVICE = {
    "python_ref_db ops_and_refs binary_ufuncs_and_refs ReductionPythonRefInfo PythonRefInfo": (
        "It describes torch._refs, which only PyTorch itself tests. Use op_db, or give an OpInfo "
        "of your own a `ref`."
    ),
    "SpectralFuncInfo ShapeFuncInfo": "Use OpInfo, with a `ref` and a `sample_inputs_func`.",
    "generate_elementwise_binary_with_scalar_samples sample_inputs_take_along_dim": (
        "Call an OpInfo's sample_inputs(device, dtype), or yield SampleInputs of your own."
    ),
    "e4m3_type e5m2_type E4M3_MAX_POS E5M2_MAX_POS": (
        "Use torch.float8_e4m3fn or torch.float8_e5m2, or their fnuz forms if "
        'isRocmArchAnyOf("gfx94"), and torch.finfo(dtype).max.'
    ),
    "XS S M L": "These are the sizes 3, 5, 10 and 20. Define the ones that you need.",
    "module_tests criterion_tests get_new_module_tests ModuleTest NewModuleTest CriterionTest": (
        f"It is part of PyTorch's own tests. Keep importing it from {_TORCH_FRAMEWORK}, or use "
        "module_db."
    ),
    "MultiProcContinousTest": "It is now spelt MultiProcContinuousTest.",
    "spawn_threads_and_init_comms": "Derive the class from MultiThreadedTestCase.",
    "get_timeout TIMEOUT_DEFAULT TIMEOUT_OVERRIDE": "Set `rank_timeout` on the class.",
    "retry": "A test that passes on a second try hides a bug. See retry_on_connect_failures.",
    "set_default_tensor_type": "Use set_default_dtype, and `with torch.device(...)`.",
    "skipIfCompiledWithoutNumpy": "devtest requires NumPy, so remove the decorator.",
    "assert_allclose": "Use assert_close.",
    "skipIfMps": "It is now spelt skipIfMPS.",
    "skipIfRocm_BUGGY": "Use skipIfRocm.",
    "sandcastle_skip": "It is now called skip_but_pass_in_sandcastle.",
    "sandcastle_skip_if": "It is now called skip_but_pass_in_sandcastle_if.",
    "tf32_is_not_fp32": "Use torch.cuda.is_tf32_supported().",
    "repeat_test_for_types": 'Use @dtypes, or @parametrize("dtype", ...).',
}


def advice_for(name: str) -> str:
    """Return what to use in place of a name of torch's framework, or "" if nothing is known."""
    return next((advice for names, advice in _ADVICE.items() if name in names.split()), "")


def error(name: str, known: Sequence[str], caller: FrameType | None) -> Exception:
    """Return the exception for a missing ``name``, which the frame ``caller`` looked up.

    ``hasattr`` needs an AttributeError, but ``from devtest import name`` would replace that by an
    ImportError without the advice. No class can be both, so the type depends on the instruction
    that the frame is executing.
    """
    message = f"module 'devtest' has no attribute {name!r}."
    # Tools probe every module for special names, and searching for a similar name is slow.
    # Python finds a submodule that is still being imported only after an AttributeError.
    if name.startswith("__") or f"devtest.{name}" in sys.modules:
        return AttributeError(message, name=name)
    from devtest._compat.cpython import is_importing_name  # Not needed for `import devtest`.

    fallback = f"If it exists in {_TORCH_FRAMEWORK}, you can keep importing it from there."
    advice = advice_for(name) or f"{suggestion(name, known)} {fallback}".lstrip()
    if caller and is_importing_name(caller):
        return ImportError(f"cannot import name {name!r} from 'devtest'. {advice}")
    return AttributeError(f"{message} {advice}", name=name)


def loading_error(name: str, cause: AttributeError | ImportError) -> ImportError:
    """Return the exception for a ``name`` whose module failed to import."""
    message = f"devtest.{name} could not be loaded: {cause}"
    if version := getattr(sys.modules.get("torch"), "__version__", None):
        message += (
            f"\nIf that is a part of torch, this devtest does not support torch {version}. "
            "Upgrade devtest, or install another release of torch."
        )
    if isinstance(cause, ModuleNotFoundError):
        return ModuleNotFoundError(message, name=cause.name)
    return ImportError(message)
