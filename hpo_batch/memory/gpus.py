"""Common CUDA GPUs, for estimates made without one."""

import difflib
import re
from dataclasses import dataclass
from functools import lru_cache

from hpo_batch import defaults
from hpo_batch.errors import UsageError
from hpo_batch.units import MIB

# A CUDA context lies outside the allocator. Before Hopper, reported sizes run from under 300 MiB to this.
CONTEXT_BYTES = 640 * MIB
_HOPPER_CONTEXT_BYTES = 864 * MIB  # an H100's took 766 to 846 MiB
# So does NCCL. A group of one took 562 MiB on an H100, and a first collective is reported to add 512 MiB.
NCCL_BYTES = 1280 * MIB
VOLTA = (7, 0)  # the first capability with tensor cores
AMPERE = (8, 0)  # the first capability with bfloat16 and flash attention
HOPPER = (9, 0)

_MEMORY = re.compile(r"(?<![a-z\d.])(\d{1,9}) ?g(?:i?b)?(?![a-z\d.])")
_SAYS_NOTHING = re.compile(
    r"nvidia|geforce|tesla|quadro|generation|rtx|gtx|gpu|pcie|(?:sxm|hbm)\d?e?|[^a-z\d]"
    r"|blackwell|server|workstation|max-q|edition|(?<=sxm\d )ac"
)


@dataclass(frozen=True)
class Gpu:
    """A model of GPU.

    Attributes:
        capacity_bytes: About the total that CUDA reports, which the driver and ECC make less than the label.
        capability: The compute capability, which decides cuBLAS's workspace and the attention kernel.
        multiprocessors: Their number decides the scratch memory of sums.
        label_gb: The memory that it is sold with.
    """

    name: str
    capacity_bytes: int
    capability: tuple[int, int]
    multiprocessors: int
    label_gb: int


GPUS: tuple[Gpu, ...] = tuple(
    Gpu(name, int(capacity_gib * 1024) * MIB, capability, multiprocessors, label_gb)
    for name, label_gb, capacity_gib, capability, multiprocessors in (
        ("P100", 16, 15.8, (6, 0), 56),
        ("T4", 16, 14.6, (7, 5), 40),
        ("V100-16GB", 16, 15.7, (7, 0), 80),
        ("V100-32GB", 32, 31.7, (7, 0), 80),
        ("A10", 24, 22.0, (8, 6), 72),
        ("A10G", 24, 22.0, (8, 6), 80),
        ("A30", 24, 23.5, (8, 0), 56),
        ("A40", 48, 44.3, (8, 6), 84),
        ("A100-40GB", 40, 39.4, (8, 0), 108),
        ("A100-80GB", 80, 79.1, (8, 0), 108),
        ("A800-40GB", 40, 39.4, (8, 0), 108),
        ("A800-80GB", 80, 79.1, (8, 0), 108),
        ("L4", 24, 22.0, (8, 9), 58),
        ("L40", 48, 44.3, (8, 9), 142),
        ("L40S", 48, 44.3, (8, 9), 142),
        ("H20", 96, 95.0, (9, 0), 78),
        ("H100", 80, 79.1, (9, 0), 132),
        ("H100 NVL", 94, 93.0, (9, 0), 132),
        ("H200", 141, 139.7, (9, 0), 132),
        ("H200 NVL", 141, 139.7, (9, 0), 132),
        ("H800", 80, 79.1, (9, 0), 132),
        ("GH200-96GB", 96, 94.5, (9, 0), 132),
        ("GH200-144GB", 144, 142.5, (9, 0), 132),
        ("B200", 180, 178.3, (10, 0), 148),
        ("B300", 288, 267.6, (10, 3), 148),
        ("GB200", 186, 184.0, (10, 0), 152),
        ("GB10", 128, 119.6, (12, 1), 48),
        ("GTX 1080 Ti", 11, 10.9, (6, 1), 28),
        ("RTX 2080 Ti", 11, 10.6, (7, 5), 68),
        ("RTX 3060", 12, 11.7, (8, 6), 28),
        ("RTX 3060 Ti", 8, 7.7, (8, 6), 38),
        ("RTX 3070", 8, 7.7, (8, 6), 46),
        ("RTX 3070 Ti", 8, 7.7, (8, 6), 48),
        ("RTX 3080", 10, 9.7, (8, 6), 68),
        ("RTX 3080 Ti", 12, 11.6, (8, 6), 80),
        ("RTX 3090", 24, 23.6, (8, 6), 82),
        ("RTX 3090 Ti", 24, 23.6, (8, 6), 84),
        ("RTX 4060", 8, 7.7, (8, 9), 24),
        ("RTX 4060 Ti-8GB", 8, 7.6, (8, 9), 34),
        ("RTX 4060 Ti-16GB", 16, 15.6, (8, 9), 34),
        ("RTX 4070", 12, 11.6, (8, 9), 46),
        ("RTX 4070 Ti", 12, 11.6, (8, 9), 60),
        ("RTX 4070 Ti SUPER", 16, 15.6, (8, 9), 66),
        ("RTX 4080", 16, 15.6, (8, 9), 76),
        ("RTX 4090", 24, 23.5, (8, 9), 128),
        ("RTX 5060 Ti-8GB", 8, 7.5, (12, 0), 36),
        ("RTX 5060 Ti-16GB", 16, 15.4, (12, 0), 36),
        ("RTX 5070 Ti", 16, 15.4, (12, 0), 70),
        ("RTX 5080", 16, 15.4, (12, 0), 84),
        ("RTX 5090", 32, 31.3, (12, 0), 170),
        ("RTX A4000", 16, 15.6, (8, 6), 48),
        ("RTX A5000", 24, 23.6, (8, 6), 64),
        ("RTX A6000", 48, 47.4, (8, 6), 84),
        ("RTX 6000 Ada", 48, 47.4, (8, 9), 142),
        ("RTX PRO 6000", 96, 94.9, (12, 0), 188),
    )
)


def find_gpu(name: str) -> Gpu:
    """The GPU that a person or torch means. Of several with one name, it is the smallest.

    >>> find_gpu("NVIDIA A100-SXM4-80GB").name, find_gpu("a100").name, find_gpu("rtx4090").name
    ('A100-80GB', 'A100-40GB', 'RTX 4090')
    """
    if not isinstance(name, str):
        raise UsageError(f'gpu must be the name of a GPU, such as "A100-40GB", not {name!r}.')
    if found := _in_catalogue(name):
        return found
    model = _parse(name)[0]
    near = difflib.get_close_matches(model, {_parse(gpu.name)[0] for gpu in GPUS}, n=2, cutoff=0.7)
    meant = " or ".join(repr(gpu.name) for close in near for gpu in GPUS if _parse(gpu.name)[0] == close)
    raise UsageError(
        f"The GPU {name!r} is not in the catalogue.{f' Did you mean {meant}?' if meant else ''} For any "
        f'other GPU give its memory, as in budget="24GiB". Known: {", ".join(gpu.name for gpu in GPUS)}.'
    )


def with_memory_in_gb(name: str) -> str:
    """A GPU's name with its memory spelt as drivers spell it.

    >>> with_memory_in_gb("A100 80G"), with_memory_in_gb("a100-40 GiB"), with_memory_in_gb("A10G MIG 1g.5gb")
    ('A100 80GB', 'a100-40GB', 'A10G MIG 1g.5gb')
    """
    return re.sub(_MEMORY.pattern, r"\1GB", name, flags=re.IGNORECASE)


@lru_cache
def with_its_memory(device: str) -> str:
    """A driver's name for a GPU, which often leaves the memory out, with that from the catalogue.

    >>> with_its_memory("Tesla T4"), with_its_memory("NVIDIA A100-SXM4-80GB"), with_its_memory("cpu")
    ('Tesla T4 16GB', 'NVIDIA A100-SXM4-80GB', 'cpu')
    """
    found = None if _parse(device)[1] else _in_catalogue(device)
    return f"{device} {found.label_gb}GB" if found else device


def likely_context_bytes(capability: tuple[int, int]) -> int:
    """What to leave for a process's CUDA context until a worker has measured a larger one."""
    return _HOPPER_CONTEXT_BYTES if capability >= HOPPER else CONTEXT_BYTES


def has_large_shared_memory(capability: tuple[int, int]) -> bool:
    """Whether it is a data centre's chip since Ampere, on which attention's kernels take larger tiles."""
    return capability == AMPERE or capability[0] in (9, 10)


def usable_bytes(name: str, capacity_bytes: int, margin: float = defaults.MARGIN) -> int:
    """What a step may reserve on an idle GPU: its capacity, less a CUDA context and the margin.

    >>> [usable_bytes(name, 16384 * MIB, margin=0) // MIB for name in ("Tesla T4", "H100", "unknown")]
    [15744, 15520, 15744]
    """
    context_bytes = likely_context_bytes(gpu.capability) if (gpu := _in_catalogue(name)) else CONTEXT_BYTES
    return int(max(capacity_bytes - context_bytes, 0) * (1 - margin))


@lru_cache
def _in_catalogue(name: str) -> Gpu | None:
    model, label_gb = _parse(name)
    if (model, label_gb) in (("gh200", 120), ("gh200", 480)):  # the driver names the memory of its CPU
        label_gb = 96
    found = [
        gpu
        for gpu in GPUS
        if label_gb in (None, gpu.label_gb)
        and re.fullmatch(f"{_parse(gpu.name)[0]}({gpu.label_gb}(g|gb|gib)?)?", model)
    ]
    return min(found, key=lambda gpu: gpu.capacity_bytes, default=None)


def _parse(name: str) -> tuple[str, int | None]:
    """The model without the maker, brand and bus, and the memory if it is named."""
    text = name.lower()
    memory = _MEMORY.search(text)
    return _SAYS_NOTHING.sub("", _MEMORY.sub("", text, count=1)), int(memory[1]) if memory else None
