"""DDP for a trace. Its reducer is C++ that cannot run on fake tensors, so this allocates as that does."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hpo_batch._torch_distributed import bucket_indices
from hpo_batch.workload.containers import map_tensors

_ONE_BUCKET_MB = sys.maxsize >> 21


class DDPOnFakes(DistributedDataParallel):
    """Keeps DDP's buckets, and makes them anew after the first backward pass. A wrong likeness costs a real
    attempt, never safety."""

    def __init__(self, module: nn.Module, device_ids: Any = None, **options: Any) -> None:
        nn.Module.__init__(self)
        self.module, self.device_ids, self.require_backward_grad_sync = module, device_ids, True
        self.process_group = torch.distributed.group.WORLD
        self._cap_mb, self._has_views = options.get("bucket_cap_mb"), options.get("gradient_as_bucket_view")
        self._copies_outputs = options.get("find_unused_parameters") and not options.get("static_graph")
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.device = self._trained[0].device
        self._views: dict[Tensor, Tensor] = {}
        self._make_buckets(self._trained, self._cap_mb if self._copies_outputs else _ONE_BUCKET_MB)
        self._is_rebuilt, self._is_syncing = bool(self._copies_outputs), False
        self._ready: list[Tensor] = []
        for parameter in self._trained:
            parameter.register_post_accumulate_grad_hook(self._reduce)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._is_syncing = self.require_backward_grad_sync
            if self._ready and not self._is_rebuilt:
                self._is_rebuilt = True
                self._make_buckets(list(dict.fromkeys([*self._ready, *self._trained])), self._cap_mb)
        if self.device_ids:
            inputs, kwargs = map_tensors((inputs, kwargs), lambda tensor: tensor.to(self.device))
        output = self.module(*inputs, **kwargs)
        if self._copies_outputs:
            return map_tensors(output, lambda tensor: tensor.clone() if tensor.grad_fn else tensor)
        return output

    def _make_buckets(self, parameters: Sequence[Tensor], cap_mb: float | None) -> None:
        self._views = {}
        for indices in bucket_indices(list(parameters), cap_mb):
            members = [parameters[index] for index in indices]
            lengths = [member.numel() for member in members]
            bucket = members[0].new_empty(sum(lengths))
            for member, part in zip(members, bucket.split(lengths), strict=True):
                self._views[member] = part.view(member.shape)
                if self._has_views and member.grad is not None:
                    member.grad = self._views[member]

    def _reduce(self, parameter: Tensor) -> None:
        if self._is_syncing and not self._is_rebuilt:
            self._ready.append(parameter)
        if self._is_syncing and self._has_views:
            parameter.grad = self._views[parameter]
