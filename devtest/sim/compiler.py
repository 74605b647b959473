"""``torch.compile`` and extensions under simulated CUDA, where no GPU code can run.

A graph with CUDA tensors runs as ``aot_eager`` in place of inductor. A graph on the CPU is compiled
as usual. Each module is changed when it is imported, since importing them here would take seconds.
"""

import functools
import os
from typing import Any

import torch

from devtest._base.import_hooks import after_import
from devtest.sim.status import NeedsRealGpu, needing_a_gpu
from devtest.tensors.tree import tensor_leaves


def install() -> None:
    torch._C._jit_override_can_fuse_on_gpu(False)  # TorchScript would compile kernels with NVRTC.
    # transformers would download compiled CUDA kernels in place of its layers.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    after_import("torch._inductor.compile_fx", _patch_inductor)
    after_import("torch.utils.cpp_extension", _patch_extensions)


def _patch_inductor(module: Any) -> None:
    compile_fx = module.compile_fx

    @functools.wraps(compile_fx)
    def compile_without_a_gpu(graph: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if not _uses_cuda(graph, inputs):
            return compile_fx(graph, inputs, *args, **options)
        from torch._inductor.virtualized import V

        if V.aot_compilation:
            raise NeedsRealGpu.for_use_of("AOTInductor")
        # A test wants to read the code. Dynamo would wrap an error that is raised here.
        if getattr(module.GraphLowering, "save_output_code", None):
            return needing_a_gpu("The code that inductor generates for CUDA")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module.compile_fx = compile_without_a_gpu


def _uses_cuda(graph: Any, inputs: Any) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    return any(tensor.is_cuda for tensor in tensor_leaves((inputs, values)))


def _patch_extensions(module: Any) -> None:
    build = module._jit_compile

    @functools.wraps(build)
    def build_unless_cuda(name: str, sources: Any, *args: Any, **options: Any) -> Any:
        if any(map(module._is_cuda_file, [sources] if isinstance(sources, str) else sources)):
            raise NeedsRealGpu.for_use_of(f"The CUDA extension {name}")
        return build(name, sources, *args, **options)

    module._jit_compile = build_unless_cuda
