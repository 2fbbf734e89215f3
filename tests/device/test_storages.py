import pytest
import torch

from hpo_batch.device.storages import parked_on_host, storage_bytes, storages_of


def test_parking_empties_storages_and_keeps_ties_and_views_through_an_error():
    weight = torch.nn.Parameter(torch.arange(12.0).reshape(3, 4))
    view = weight.detach()[1]
    with pytest.raises(KeyboardInterrupt), parked_on_host(storages_of([weight, view]).values()):
        assert storage_bytes([weight, view]) == 0
        raise KeyboardInterrupt
    view += 100
    assert weight.flatten().tolist() == [0, 1, 2, 3, 104, 105, 106, 107, 8, 9, 10, 11]
    assert storage_bytes([weight, view]) == 48
