import pytest
import torch

import devtest


def test_the_scaling_case_has_two_equal_models_that_share_nothing():
    control, scaled, first, second, data, loss, step = devtest._create_scaling_case(
        "cpu", optimizer_ctor=torch.optim.Adagrad
    )
    assert loss(control(data[step][0]), scaled(data[step][0])) == 0
    for model, optimizer in ((control, first), (scaled, second)):
        assert optimizer.param_groups[0]["params"][0] is model[0].weight
        assert optimizer.defaults["lr"] == 1
    assert control[0].weight.data_ptr() != scaled[0].weight.data_ptr()


def test_the_basic_net_shares_its_child():
    layer, net, both = devtest._create_basic_net()
    assert both[0] is both[1] is net and net.l1 is not layer
    assert len(both.state_dict()) == 8 and len(list(both.parameters())) == 2


def test_a_mask_is_never_all_false():
    assert all(devtest.mask_not_all_zeros((1,)).item() for _ in range(30))
    with pytest.raises(devtest.UsageError, match="no element"):
        devtest.mask_not_all_zeros((2, 0))


def test_the_singular_values_are_distinct_and_near_one():
    matrices = devtest.make_fullrank_matrices_with_distinct_singular_values(
        2, 3, 4, device="cpu", dtype=torch.complex64, requires_grad=True
    )
    assert matrices.is_leaf and matrices.requires_grad
    expected = torch.tensor([3 / 2, 5 / 4, 2 / 3]).expand(2, 3)
    torch.testing.assert_close(torch.linalg.svdvals(matrices), expected)
