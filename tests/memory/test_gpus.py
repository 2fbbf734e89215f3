import pytest

import hpo_batch as hb
from hpo_batch.memory.gpus import GPUS, find_gpu, usable_bytes
from hpo_batch.units import GIB


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("a100_80g", "A100-80GB"),
        ("A100-80", "A100-80GB"),
        ("A10080GB", "A100-80GB"),
        ("a100", "A100-40GB"),
        ("A10", "A10"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("H100-80GB", "H100"),
        ("NVIDIA H100 NVL", "H100 NVL"),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("Tesla T4", "T4"),
        ("T4 GPU", "T4"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        (" rtx-3060 (12 GiB) ", "RTX 3060"),
        ("3090", "RTX 3090"),
        ("A6000", "RTX A6000"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("L40S", "L40S"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA GB10", "GB10"),
        ("NVIDIA GH200 480GB", "GH200-96GB"),
        ("NVIDIA GH200 144G HBM3e", "GH200-144GB"),
        ("NVIDIA H200 NVL", "H200 NVL"),
        ("NVIDIA H800 PCIe", "H800"),
        ("NVIDIA A800-SXM4-80GB", "A800-80GB"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA GeForce RTX 3060 Ti", "RTX 3060 Ti"),
        ("NVIDIA GeForce RTX 4060 Ti", "RTX 4060 Ti-8GB"),
        ("4060ti 16gb", "RTX 4060 Ti-16GB"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti SUPER"),
    ],
)
def test_a_card_is_found_as_people_and_torch_spell_it(typed, name):
    assert find_gpu(typed).name == name


@pytest.mark.parametrize(
    "typed",
    [
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "RTX 4090 Laptop GPU",
        "RTX 3050 Ti",
        "H20-3e",
        "A100-20GB",
        "",
        None,
    ],
)
def test_a_card_with_other_memory_is_never_taken_for_a_known_one(typed):
    with pytest.raises(hb.Error, match="A100-40GB"):
        find_gpu(typed)


def test_the_error_suggests_a_card_and_a_budget():
    with pytest.raises(hb.Error, match=r"'RTX 4099' is not.*Did you mean 'RTX 4090'.*budget="):
        find_gpu("RTX 4099")


def test_every_card_is_found_by_its_name_and_has_a_little_less_than_its_label():
    for gpu in GPUS:
        assert find_gpu(gpu.name) is gpu
        assert 0.9 * gpu.label_gb * GIB < gpu.capacity_bytes < gpu.label_gb * GIB
        assert (
            0.84 * gpu.capacity_bytes < usable_bytes(gpu.name, gpu.capacity_bytes) < 0.95 * gpu.capacity_bytes
        )
