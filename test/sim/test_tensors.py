"""Placement, memory and storages."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from devtest import assert_close

pytestmark = pytest.mark.forked_with_sim


def test_results_are_plain_tensors_with_the_cpus_values_and_strides():
    host = torch.randn(3, 4, dtype=torch.complex64)
    functions = [
        lambda x: x.t() * 2,
        lambda x: 2 - x.real // 3 % 2,
        lambda x: x.mH @ x,
        lambda x: x.conj().clone(),
        lambda x: x.conj().imag.contiguous(),
        lambda x: torch.empty_like(x).copy_(x.conj()),
        lambda x: torch.linalg.svd(x).Vh,
        lambda x: torch.cat([x, x])[::2].unfold(1, 2, 1),
        lambda x: x.view(torch.int32) << 1,
        lambda x: x.real.sort().indices,
        lambda x: x.clone().conj_physical_(),
        lambda x: torch.mode(x.real, out=(x.real.new_empty(0), x.real.long().resize_(0))).values,
        lambda x: torch.linalg.lu_solve(
            *torch.linalg.lu_factor(x[:, :3]), x[:, 1:], left=False, out=x.new_empty(0)
        ),
    ]
    for function in functions:
        actual, expected = function(host.to("sim:1")), function(host)
        assert type(actual) is torch.Tensor and actual.device == torch.device("sim:1")
        assert actual.stride() == expected.stride() and actual.cpu().equal(expected)


def test_devices_do_not_mix():
    x, host = torch.ones(2, device="sim"), torch.ones(2)
    mixtures = [
        lambda: x + host,
        lambda: host @ x,
        lambda: x * x.to("sim:1"),
        lambda: x * x.to("sim:1")[0],
        lambda: torch.cat([x, host]),
        lambda: torch.add(x, x, out=host),
        lambda: host[0].add_(x[0]),
        lambda: host[x.long()],
        lambda: x.index_select(0, host.long()),
        lambda: torch.conv1d(x[None, None], host[None, None]),
    ]
    for mixture in mixtures:
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mixture()
    for export in (x.numpy, lambda: np.asarray(x)):
        with pytest.raises(TypeError, match="can't convert sim:0"):
            export()
    with pytest.raises(RuntimeError, match="invalid device ordinal 2"):
        host.to("sim:2")


def test_cpu_scalars_and_indices_are_allowed():
    x = torch.tensor(2.0) * torch.arange(3.0, device="sim")
    x[torch.tensor([0])] = torch.tensor(7.0)
    x[1] = 5
    assert x[torch.tensor([True, True, False])].tolist() == [7, 5]
    assert x[[2]].device == x.device


def test_a_bare_name_means_the_current_device():
    host = torch.ones(1, requires_grad=True)
    with torch.sim.device(1):
        made = [torch.ones(1, device="sim"), host.to("sim"), torch.tensor(1, device="sim")]
        assert host.to("sim:0").device.index == 0
    assert [x.device.index for x in made] == [1, 1, 1] and made[1].requires_grad
    assert host.to("sim").device.index == 0
    with torch.device("sim:1"):
        assert (torch.eye(2) + torch.tensor([1.0])).device.index == 1


def test_fresh_memory_is_poisoned():
    for dtype in (torch.float32, torch.bfloat16, torch.complex128):
        assert torch.empty(3, dtype=dtype, device="sim").isnan().all()
    x = torch.zeros(2, dtype=torch.int16, device="sim")
    assert x.new_empty_strided((2,), (3,)).tolist() == [32767, 32767]
    assert x.resize_(3).tolist() == [0, 0, 32767]


def test_memory_is_counted_for_each_device_as_long_as_a_storage_lives():
    x = torch.ones(100, device="sim:1", requires_grad=True)
    view, loss = x.detach()[:1], x.exp().sum()  # The graph alone holds the exponentials.
    assert (torch.sim.memory_allocated(0), torch.accelerator.memory_allocated(1)) == (0, 804)
    del x, loss
    assert torch.sim.memory_allocated("sim:1") == 400
    view.resize_(250)
    assert torch.sim.memory_allocated(1) == 1000
    del view
    assert (torch.sim.memory_allocated(1), torch.sim.max_memory_allocated(1)) == (0, 1000)
    torch.accelerator.reset_peak_memory_stats(1)
    assert torch.accelerator.max_memory_allocated(1) == 0


def test_views_follow_a_storage_that_is_reallocated():
    out = torch.zeros(1, device="sim")
    view = out.view(1)
    assert torch.arange(5.0, 9.0, out=out.resize_(0)) is out
    assert out.tolist() == [5, 6, 7, 8] and view.item() == 5
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):  # torch 2.11 cannot move a storage.
        with pytest.raises(NotImplementedError, match="Resizing a storage"):
            out.untyped_storage().resize_(0)
        return
    assert view.data_ptr() == out.data_ptr()

    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        out + 1
    out.untyped_storage().resize_(16)
    assert out.isnan().all()
    assert view.set_(out.untyped_storage(), 2, (4,)).untyped_storage().nbytes() == 24
    assert view.set_().shape == (0,)


def test_copies_and_files_keep_devices_and_sharing():
    def saved(value, map_location=None, **options):
        file = io.BytesIO()
        torch.save(value, file, **options)
        return torch.load(io.BytesIO(file.getvalue()), map_location)

    x = torch.arange(4.0, device="sim:1")
    for clone in (copy.deepcopy, saved, lambda x: saved(x, _use_new_zipfile_serialization=False)):
        whole, part = clone([x, x[2:]])
        whole.neg_()
        assert part.device == x.device and part.tolist() == [-2, -3] and x[3] == 3
    assert_close(pickle.loads(pickle.dumps(x)), x)
    assert saved(x, "cpu").is_cpu and saved(x.cpu(), "sim:0").is_sim
    storage = x.untyped_storage()
    assert storage.clone().tolist() == storage.tolist() and storage.new().device == x.device
    assert torch._lazy_clone(x).add_(1)[0] == 1 and x[0] == 0
    assert repr(x) == "tensor([0., 1., 2., 3.], device='sim:1')"


def test_tensors_are_inference_tensors_only_in_inference_mode():
    with torch.inference_mode():
        inside = torch.ones(2, device="sim").add_(1)
    assert inside.is_inference() and not (inside + 1).is_inference()


def test_other_layouts_are_refused_with_an_explanation():
    x = torch.eye(2, device="sim")
    attempts = [
        x.to_sparse,
        lambda: x.cpu().to_sparse().to("sim"),
        lambda: x.cpu().to_sparse_csr().to("sim") @ x,
        lambda: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda: torch.nested.nested_tensor([x, x]) + 1,
    ]
    for attempt in attempts:
        with pytest.raises(NotImplementedError, match="on sim, which has only dense"):
            attempt()


def test_a_custom_operator_for_the_cpu_does_not_run_on_sim():
    library = torch.library.Library("sim_test", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    x = torch.ones(1, device="sim")
    with pytest.raises(NotImplementedError, match="'sim' backend"):
        torch.ops.sim_test.twice(x)
    library.impl("twice", lambda x: x + x, "PrivateUse1")
    assert torch.ops.sim_test.twice(x).item() == 2


def test_each_device_has_its_own_random_stream():
    expected, before = torch.rand(4), torch.get_rng_state()
    with torch.random.fork_rng(device_type="sim"):
        assert torch.rand(4, device="sim:0").cpu().equal(expected)
        torch.nn.functional.dropout(torch.ones(9, device="sim:0"))
        assert torch.get_rng_state().equal(before)
    for device in ("sim:0", "sim:1"):
        assert torch.rand(4, device=device).cpu().equal(expected)

    generator = copy.deepcopy(torch.Generator("sim:1").manual_seed(0))
    assert generator.device == torch.device("sim:1")
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert torch.rand(4, device="sim:1", generator=generator).cpu().equal(expected)
    with pytest.raises(RuntimeError, match="Expected a 'sim' device type for generator"):
        torch.poisson(expected.to("sim"), torch.Generator())
