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
    "_create_scaling_case _create_scaling_models_optimizers do_test_dtypes do_test_empty_full": (
        "It is part of PyTorch's own tests. Copy it into your suite, or keep importing it "
        f"from {_TORCH_FRAMEWORK}."
    ),
    "_assertGradAndGradgradChecks": "Call gradcheck, then gradgradcheck.",
    "compare_equal_outs_and_grads": (
        "Call assertEqual on the two outputs, then on torch.autograd.grad of each."
    ),
    "MultiProcContinousTest": "It is now spelt MultiProcContinuousTest.",
    "spawn_threads_and_init_comms": "Derive the class from MultiThreadedTestCase.",
    "get_timeout TIMEOUT_DEFAULT TIMEOUT_OVERRIDE": "Set `rank_timeout` on the class.",
    "download_file": "Use torch.hub.download_url_to_file, or keep the file beside the tests.",
    "find_library_location": 'Use Path(torch.__file__).parent / "lib" / name.',
    "get_cycles_per_ms": "Time torch.cuda._sleep(cycles) between two torch.cuda.Events.",
    "get_function_arglist": "Use inspect.getfullargspec(function).args.",
    "mask_not_all_zeros": "Use make_tensor with dtype=torch.bool, and set one element to True.",
    "remove_device_and_dtype_suffixes": (
        "To select every variant of a test, give its name in the source: TestFoo.test_foo."
    ),
    "retry": "A test that passes on a second try hides a bug. See retry_on_connect_failures.",
    "set_default_tensor_type": "Use set_default_dtype, and `with torch.device(...)`.",
    "skipIfNNModuleInlined": "Dynamo always inlines modules now, so use unittest.skip.",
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
