"""DDP for a trace. Its reducer is C++ that cannot run on fake tensors, so this allocates as that does.

A wrong likeness costs a real attempt, never safety.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hpo_batch._torch.distributed import bucket_indices
from hpo_batch.data.containers import map_tensors

_ONE_BUCKET_MB = sys.maxsize >> 21


class DDPOnFakes(DistributedDataParallel):
    def __init__(self, module: nn.Module, device_ids: Any = None, **options: Any) -> None:
        nn.Module.__init__(self)
        self.module, self.device_ids, self.require_backward_grad_sync = module, device_ids, True
        self.process_group: Any = torch.distributed.group.WORLD
        self.device = next(module.parameters()).device
        self.static_graph = bool(options.get("static_graph"))
        self.find_unused_parameters = bool(options.get("find_unused_parameters")) and not self.static_graph
        self.reducer: Any = _Reducer(
            [parameter for parameter in module.parameters() if parameter.requires_grad],
            options.get("bucket_cap_mb"),
            has_views=bool(options.get("gradient_as_bucket_view")),
            rebuilds_after=0 if self.find_unused_parameters else 1 + self.static_graph,
        )

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self.reducer.is_syncing = False
            self.reducer._rebuild_buckets()
        if self.device_ids:
            inputs, kwargs = map_tensors((inputs, kwargs), lambda tensor: tensor.to(self.device))
        output = self.module(*inputs, **kwargs)
        if torch.is_grad_enabled() and self.require_backward_grad_sync:
            self.reducer.prepare_for_backward()
        if self.find_unused_parameters:
            return map_tensors(output, lambda tensor: tensor.clone() if tensor.grad_fn else tensor)
        return output


class _Reducer:
    """Keeps the buckets. After so many passes, it makes them anew in the order of the gradients."""

    def __init__(
        self, parameters: list[nn.Parameter], cap_mb: float | None, *, has_views: bool, rebuilds_after: int
    ) -> None:
        self.is_syncing = False
        self._parameters, self._cap_mb = parameters, cap_mb
        self._has_views, self._rebuilds, self._passes_left = has_views, rebuilds_after > 0, rebuilds_after
        self._ready: list[Tensor] = []
        self._make_buckets(parameters, _ONE_BUCKET_MB if self._rebuilds else cap_mb)
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self._reduce)

    def prepare_for_backward(self, *_: object) -> None:
        self.is_syncing, self._passes_left = True, max(self._passes_left - 1, 0)

    def _rebuild_buckets(self) -> None:
        if self._ready and self._rebuilds and not self._passes_left:
            self._rebuilds = False
            self._make_buckets(list(dict.fromkeys([*self._ready, *self._parameters])), self._cap_mb)

    def _make_buckets(self, parameters: Sequence[Tensor], cap_mb: float | None) -> None:
        self._views: dict[Tensor, Tensor] = {}
        for indices in bucket_indices(list(parameters), cap_mb):
            members = [parameters[index] for index in indices]
            lengths = [member.numel() for member in members]
            bucket = members[0].new_empty(sum(lengths))
            for member, part in zip(members, bucket.split(lengths), strict=True):
                self._views[member] = part.view(member.shape)
                if self._has_views and member.grad is not None:
                    member.grad = self._views[member]

    def _reduce(self, parameter: Tensor) -> None:
        if self.is_syncing and self._rebuilds:
            self._ready.append(parameter)
        if self.is_syncing and self._has_views:
            parameter.grad = self._views[parameter]
