"""Lightning's DDP strategy: which ranks check, and how a plan reaches processes that `fit` spawns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import cloudpickle
import torch.distributed as dist

from hpo_batch.device.cuda import Cuda
from hpo_batch.errors import InvalidWorkload, warn
from hpo_batch.integrations.patches import Patches
from hpo_batch.rng import preserve_rng_state
from hpo_batch.step.parallel import DDP
from hpo_batch.units import format_bytes


@dataclass(frozen=True)
class Rank:
    """Which process of a DDP fit this is."""

    parallel: DDP
    syncs_batch_norm: bool
    global_rank: int = 0
    local_rank: int = 0
    node_rank: int = 0

    @classmethod
    def of(cls, pl: Any, trainer: Any) -> "Rank | None":
        strategy = trainer.strategy
        if isinstance(strategy, pl.strategies.SingleDeviceStrategy):
            return None
        if not isinstance(strategy, pl.strategies.DDPStrategy) or "DeepSpeed" in type(strategy).__name__:
            raise InvalidWorkload(
                f"The trainer uses {type(strategy).__name__}, which is not supported. "
                'Pass it strategy="ddp", or devices=1.'
            )
        if strategy._start_method == "fork" and strategy.root_device.type == "cuda":
            raise InvalidWorkload('A check starts CUDA, which a fork cannot use. Pass strategy="ddp_spawn".')
        if strategy._ddp_comm_hook is not None:
            warn("The probe runs no ddp_comm_hook. If yours keeps tensors, lower the budget by them.")
        options = dict(strategy._ddp_kwargs)
        if trainer.accumulate_grad_batches > 1:  # until they are synchronized, gradients are no views
            options.pop("gradient_as_bucket_view", None)
        parallel = DDP(strategy.num_nodes * strategy.num_processes, **options)
        return cls(
            parallel,
            strategy._layer_sync is not None,
            strategy.global_rank,
            strategy.local_rank,
            strategy.node_rank,
        )

    def as_first(self) -> "Rank":
        return replace(self, global_rank=0, local_rank=0, node_rank=0)

    def apply_to(self, pl: Any, strategy: Any) -> None:
        """Make a single device's strategy act as DDP's. A real one would reset this process's global rank."""
        ddp = import_module(f"{pl.__name__}.strategies.ddp")
        strategy.world_size, strategy.global_rank = self.parallel.world_size, self.global_rank
        strategy.local_rank, strategy.node_rank = self.local_rank, self.node_rank
        strategy._forward_redirection = ddp._DDPForwardRedirection()
        for name in ("all_gather", "barrier", "broadcast", "pre_backward", "reduce"):
            setattr(strategy, name, partial(getattr(ddp.DDPStrategy, name), strategy))
        strategy.determine_ddp_device_ids = partial(ddp.DDPStrategy.determine_ddp_device_ids, strategy)


def spawns_ranks(trainer: Any) -> bool:
    """Whether `fit` starts the ranks from this process, which is none of them."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def start_ranks(pl: Any, trainer: Any) -> bool:
    """Have Lightning start and connect its processes now, as `fit` would. Returns whether this is one."""
    if Rank.of(pl, trainer) is None:
        return False
    strategy = trainer.strategy
    if spawns_ranks(trainer):
        _warn_of_smaller_gpus([Cuda(gpu.index) for gpu in strategy.parallel_devices if gpu.type == "cuda"])
        return False
    with preserve_rng_state():
        strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    return dist.is_initialized()


def _warn_of_smaller_gpus(gpus: list[Cuda]) -> None:
    """Before a spawn there are no ranks to ask, and only the first GPU is probed."""
    for gpu in gpus[1:]:
        if (lacking_bytes := gpus[0].free_bytes() - gpu.free_bytes()) > 0.05 * gpu.capacity_bytes():
            warn(
                f"Only {gpus[0].name} is probed, and {gpu.name} has {format_bytes(lacking_bytes)} less free. "
                'Pass strategy="ddp", under which each rank probes its own GPU, or lower the budget.'
            )


def in_spawned_ranks(trainer: Any, patches: Patches, follow: Callable[[Any], None]) -> None:
    """Call `follow` on each rank's copy of the trainer, which arrives without our patches."""
    sent = cloudpickle.dumps(follow)

    def launch(start: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return start(partial(_follow_and_run, sent, kwargs["trainer"], function), *args, **kwargs)

    patches.wrap(trainer.strategy.launcher, "launch", launch)


def _follow_and_run(
    sent: bytes, trainer: Any, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    cloudpickle.loads(sent)(trainer)
    return function(*args, **kwargs)
