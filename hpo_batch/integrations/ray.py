"""Ray Tune: each trial asks for the share of a GPU that it needs, and one that does not fit is pruned."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from optuna import TrialPruned

from hpo_batch.errors import UsageError, tolerating, warn
from hpo_batch.memory.gpus import Gpu, find_gpu, usable_bytes
from hpo_batch.predict.estimate import estimate
from hpo_batch.rng import preserve_rng_state
from hpo_batch.scheduler.budget import with_headroom
from hpo_batch.step.workload import Workload
from hpo_batch.study.check import on_refusal
from hpo_batch.units import positive_int

try:
    import ray
    from ray import tune
    from ray.tune.result import RESULT_DUPLICATE
    from ray.tune.trainable.trainable_fn_utils import _in_tune_session
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("This needs Ray Tune. Run `pip install 'hpo-batch[ray]'`.") from error

__all__ = ["resources"]

Config = dict[str, Any]

_ASKING_NODES_S = 120

logger = logging.getLogger(__name__)


def resources(
    make_work: Callable[[Config], Workload],
    batch_size: str | int | Callable[[Config], int] = "batch_size",
    *,
    gpu: str | None = None,
    cpu: float = 1,
) -> Callable[[Config], dict[str, float]]:
    """For ``tune.with_resources``: the share of a GPU that each trial needs. This process needs no GPU.

    The share is an estimate, so the trainable should still call ``hb.check(None, ...)``. Where that refuses,
    the trial ends with no result and no error, which ``OptunaSearch`` records as pruned.

    Args:
        make_work: ``config -> Workload``, as the trainable would make it.
        batch_size: Its key in the config, a fixed size, or a function of the config.
        gpu: The model of the cluster's GPUs, such as ``"A100-40GB"``. By default the nodes are asked, and
            the smallest GPU counts.
        cpu: The cores for each trial.
    """
    if isinstance(make_work, Workload) or not callable(make_work):
        raise UsageError(
            f"make_work must be a function config -> hb.Workload, not a {type(make_work).__name__}."
        )
    if not (isinstance(batch_size, str) or callable(batch_size)):
        positive_int(batch_size, "batch_size, unless it is a key or a function,")
    named = None if gpu is None else find_gpu(gpu)
    return _Resources(make_work, batch_size, cpu, [(named.name, named.capacity_bytes)] if named else [])


@dataclass
class _Resources:
    make_work: Callable[[Config], Workload]
    batch_size: str | int | Callable[[Config], int]
    cpu: float
    gpus: list[tuple[str, int]]  # the name and capacity of each

    def __call__(self, config: Config) -> dict[str, float]:
        if not self.gpus:
            self.gpus = _gpus_of_the_cluster()
        if not self.gpus:
            warn(
                'No node of the cluster has a GPU, so trials ask for none. If some will join, pass gpu="...".'
            )
            return {"cpu": self.cpu}
        return {"cpu": self.cpu, "gpu": self._share(config, *min(self.gpus, key=lambda gpu: gpu[1]))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ray sends this object to each trial's process, as a part of the trainable."""
        vars(self).update(state)
        if _end_trial not in on_refusal:
            on_refusal.append(_end_trial)

    def _share(self, config: Config, name: str, capacity_bytes: int) -> float:
        size, known = self._size(config), _in_catalogue(name)
        context_bytes = capacity_bytes - usable_bytes(name, capacity_bytes, margin=0)
        try:
            with preserve_rng_state():
                work = self.make_work(config)
        except TrialPruned:
            return 1
        budget_bytes = usable_bytes(
            name, min(capacity_bytes, known.capacity_bytes) if known else capacity_bytes
        )
        found = estimate(work, known.name if known else None, f"{budget_bytes}B", up_to=size)
        if found.max_batch < size:  # only its check may refuse it, or lower its batch
            return 1
        share = (context_bytes + with_headroom(found.bytes_at(size))) / capacity_bytes
        return min(math.ceil(100 * share) / 100, 1)

    def _size(self, config: Config) -> int:
        size = self.batch_size
        if isinstance(size, str) and size not in config:
            raise UsageError(
                f"The config has no {size!r}. Give resources() the batch size's key, or a number."
            )
        return positive_int(
            config[size] if isinstance(size, str) else size(config) if callable(size) else size, "batch_size"
        )


def _end_trial(message: str) -> None:
    """Tell Tune what it is told when a trainable returns. It then ends this thread."""
    if _in_tune_session():
        logger.warning(f"The trial is pruned. {message}")
        tune.report({RESULT_DUPLICATE: True})


def _in_catalogue(name: str) -> Gpu | None:
    with tolerating(UsageError, doing="looking a GPU up"):
        return find_gpu(name)
    return None


def _gpus_of_the_cluster() -> list[tuple[str, int]]:
    def gpus_here() -> list[tuple[str, int]]:  # it is sent by value, so the node need not import torch
        import pynvml

        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        memories = ((each, pynvml.nvmlDeviceGetMemoryInfo(each, pynvml.nvmlMemory_v2)) for each in handles)
        return [(pynvml.nvmlDeviceGetName(each), memory.total - memory.reserved) for each, memory in memories]

    if not ray.is_initialized():
        raise UsageError('Ray has not started, so its GPUs are unknown. Call ray.init(), or pass gpu="...".')
    nodes: list[Mapping[str, Any]] = [
        node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")
    ]
    task = ray.remote(num_cpus=0)(gpus_here)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    try:
        answers = ray.get(
            [task.options(scheduling_strategy=at).remote() for at in places], timeout=_ASKING_NODES_S
        )
    except ray.exceptions.RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise UsageError(
            f'The nodes cannot tell their GPUs ({cause}). Name them, as in gpu="A100-40GB".'
        ) from None
    return [gpu for answer in answers for gpu in answer]
