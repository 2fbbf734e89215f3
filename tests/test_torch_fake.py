"""Each test fails when a private API of torch's fake tensors changes."""

import pytest
import torch
from torch import nn

from hpo_batch._torch import compat as _torch_compat
from hpo_batch._torch import fake as _torch_fake


def test_fakes_share_a_storage_and_pass_for_parameters():
    mode, storage = _torch_fake.FakeTensorMode(), torch.UntypedStorage(48, device="meta")
    cpu = torch.device("cpu")
    whole, row = (
        _torch_fake.fake_view(mode, cpu, torch.float32, storage, at, (n,), (1,))
        for at, n in ((0, 12), (4, 4))
    )
    assert _torch_compat.storage_id(whole.untyped_storage()) == _torch_compat.storage_id(
        row.untyped_storage()
    )
    assert _torch_fake.device_of_fake(row) == row.device == cpu
    assert isinstance(_torch_fake.fake_parameter(whole, True), nn.Parameter)
    assert _torch_fake.is_plain_fake(row)
    with mode:
        assert not _torch_fake.is_plain_fake(torch.tensor(3.0))
        with pytest.raises(_torch_fake.DataDependentOutputException):
            row.sum().item()
        with pytest.raises(_torch_fake.DynamicOutputShapeException):
            row.nonzero()
        with _torch_compat.without_modes():
            assert type(torch.ones(1)) is torch.Tensor


def test_our_fakes_are_like_those_of_torch():
    mode, cpu = _torch_fake.new_fake_mode(), torch.device("cpu")
    ours = _torch_fake.new_fake(mode, cpu, torch.int8, (2, 3), (1, 2))
    theirs = _torch_fake.FakeTensor(mode, torch.empty(3, 2, dtype=torch.int8, device="meta").t(), cpu)
    assert (vars(ours), repr(ours), ours.stride()) == (vars(theirs), repr(theirs), theirs.stride())
    with pytest.raises(RuntimeError, match="data pointer"):
        ours.data_ptr()
    with mode:
        with _torch_compat.without_modes():
            three = torch.tensor(3.0)
        count = _torch_fake.constant_fake(mode, three)
        assert _torch_fake.run_on_constant(torch.ops.aten.add_.Tensor, count, 1) is count
        assert (count.item(), (count * 2).item()) == (4, 8)
        assert count.view(1).untyped_storage() is count.untyped_storage()
        count.view(1).add_(torch.rand(1))
        assert count.constant is None
    assert not mode.cache_enabled and hasattr(_torch_fake.FakeTensorMode(), "cache_enabled")


def test_a_fake_keeps_its_address_to_itself():
    with _torch_fake.new_fake_mode(), pytest.raises(RuntimeError, match="data pointer"):
        torch.ones(3)[1:].data_ptr()
