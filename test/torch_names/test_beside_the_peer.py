"""Helpers give what their namesakes in torch's framework give, from the same seed."""

import pytest
from harness import on_torch_2_13, python, write

PAIRS = """
import importlib
same = TestCase().assertEqual

def agree(module, name, use=lambda value: value, **tolerances):
    results = []
    for source in (devtest, importlib.import_module(f"torch.testing._internal.{module}")):
        torch.manual_seed(0)
        results.append((use(getattr(source, name)), torch.rand(1)))
    same(*results, name, **tolerances)

class T(TestCase):
    def test_flags(self):
        for module, names in {
            "inductor_utils": "HAS_CPU HAS_GPU HAS_TRITON HAS_MULTIGPU HAS_MPS RUN_CPU RUN_GPU "
            "HAS_CUDA_AND_TRITON HAS_XPU_AND_TRITON HAS_GPU_AND_TRITON",
            "common_xpu": "PLATFORM_SUPPORTS_FLASH_ATTENTION_XPU",
        }.items():
            for name in names.split():
                agree(module, name, bool)
        agree("inductor_utils", "GPU_TYPE")
        for name in ("_get_torch_cuda_version", "_get_torch_rocm_version"):
            agree("common_cuda", name, lambda get: get())

    def test_models_and_data(self):
        def scaling(make):
            *models, optimizer, _, data, loss, step = make("cpu", optimizer_kwargs={"momentum": 1})
            return [m.state_dict() for m in models], optimizer.defaults, data, repr(loss), step
        def nets(make):
            return [(repr(m), [(k, v.shape) for k, v in m.state_dict().items()]) for m in make()]
        agree("common_cuda", "_create_scaling_case", scaling)
        agree("common_nn", "_create_basic_net", nets)
        agree("common_methods_invocations", "mask_not_all_zeros", lambda f: [f((1,)), f((3, 2))])
        for dtype in (torch.float64, torch.complex64):
            use = lambda make: make(2, 3, 4, device="cpu", dtype=dtype)
            agree("common_utils", "make_fullrank_matrices_with_distinct_singular_values", use)
        use = lambda check: check(self, torch.nn.Tanh(), "cpu", (3,), 0.1, 2)
        agree("common_nn", "_test_bfloat16_ops", use)

    def test_references(self):
        agree("common_nn", "loss_reference_fns", sorted)
        for batch in ((), (3,)):
            for extra in ((), (2,)) if batch else ((),):
                def use(references):
                    x, w, b = map(torch.randn, [(*batch, 5), (4, *extra, 5), (4, *extra)])
                    target = torch.randint(4, (*batch, *extra))
                    return references["LinearCrossEntropyLoss"](x, w, target, b, reduction="none")
                agree("common_nn", "loss_reference_fns", use)
        use = lambda f: f["KLDivLoss_log_target"](torch.rand(2, 3), torch.rand(2, 3), "batchmean")
        agree("common_nn", "loss_reference_fns", use)

    def test_names_and_paths(self):
        names = "test_a test_a_cpu test_a_cpu_bool test_a_int8 test_a_xla_int8 test_int8_a".split()
        agree("common_utils", "remove_device_and_dtype_suffixes", lambda f: list(map(f, names)))
        for file in ("libc10.so", "absent.so"):
            agree("common_utils", "find_library_location", lambda find: str(find(file)))

    def test_subclasses(self):
        def use(cls):
            x = cls(torch.randn(2, 3), torch.randn(2, 3)).requires_grad_()
            y = x.t()[1:].sin().max(0)
            y.values.sum().backward()
            return repr((y, x.grad)), x.t().stride(), x.__tensor_flatten__()
        agree("two_tensor", "TwoTensor", use)
        def logged(capture):
            with capture() as lines:
                torch.randn(2, requires_grad=True).split(1)[0].max(0).values.backward()
            return lines
        agree("logging_tensor", "capture_logs_with_logging_tensor_mode", logged)
"""


@pytest.mark.slow
@on_torch_2_13
def test_each_name_agrees(tmp_path):
    done = python(tmp_path, write(tmp_path, PAIRS))
    assert done.returncode == 0 and "Ran 5 tests" in done.stderr + done.stdout, done.stderr
