"""How a Trainer wraps its model on several GPUs."""

import copy
from typing import Any

import torch
from accelerate.utils import fsdp_utils
from torch import nn
from transformers import Trainer

from hpo_batch.patching import patched
from hpo_batch.step.parallel import DDP, FSDP, Parallel


def parallel_of(trainer: Trainer, twin: Trainer) -> Parallel | None:
    """The trainer's strategy. `twin` is its copy for the worker."""
    args = trainer.args
    if trainer.is_fsdp_enabled:
        return _AcceleratesFSDP(args.world_size, twin.accelerator)
    if args.world_size == 1:
        return None
    handler = trainer.accelerator.ddp_handler
    return DDP(args.world_size, **(handler.to_kwargs() if handler else {}))


class _AcceleratesFSDP(FSDP):
    """Accelerate's own code shards the model, since it has rules of its own for embeddings and the head."""

    def __init__(self, world_size: int, accelerator: Any) -> None:
        offload = accelerator.state.fsdp_plugin.cpu_offload
        super().__init__(world_size, **({"offload_policy": offload} if offload else {}))
        self._accelerator = accelerator

    def _shard(self, model: nn.Module, mesh: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        def on_our_mesh(module: Any, **options: Any) -> Any:
            return fully_shard(module, **options | {"mesh": mesh})

        accelerator = self._accelerator
        plugin = copy.copy(accelerator.state.fsdp_plugin)
        plugin.cpu_ram_efficient_loading = False  # the worker has the weights already
        plugin.set_auto_wrap_policy(model)
        with (
            patched(accelerator.state, "fsdp_plugin", plugin),
            patched(torch.distributed.fsdp, "fully_shard", on_our_mesh),
        ):
            if plugin.activation_checkpointing:
                fsdp_utils.fsdp2_apply_ac(accelerator, model)
            fsdp_utils.fsdp2_prepare_model(accelerator, model)
        if hasattr(model, "generate"):
            torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")
