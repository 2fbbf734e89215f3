"""What `training_step` returns beside the loss, put together again after a split."""

from collections import defaultdict
from typing import Any

import torch

from hpo_batch.workload.containers import tensors_of


def per_sample(outputs: dict[str, Any], chunk: Any) -> dict[str, torch.Tensor]:
    """The outputs that have a row for each of the chunk's samples, or for each of its tokens."""
    counts = {
        count for part in tensors_of(chunk) for count in (part.shape[:1].numel(), part.shape[:2].numel())
    }
    return {
        name: value.detach()
        for name, value in outputs.items()
        if isinstance(value, torch.Tensor) and value.ndim and value.shape[0] in counts
    }


class JoinedOutputs:
    """Rows are concatenated, and scalar floats averaged as the loss is. The rest is the last chunk's."""

    def __init__(self) -> None:
        self._rows: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._means: dict[str, Any] = defaultdict(float)
        self._last: dict[str, Any] = {}

    def add(self, outputs: dict[str, Any], chunk: Any, share: float) -> None:
        rows = per_sample(outputs, chunk)
        for name, value in outputs.items():
            if name in rows:
                self._rows[name].append(rows[name])
            elif isinstance(value, torch.Tensor) and not value.ndim and value.is_floating_point():
                self._means[name] += value.detach() * share
            else:
                self._last[name] = value

    def whole(self) -> dict[str, Any]:
        rows = {
            name: torch.cat(parts) if len({part.shape[1:] for part in parts}) == 1 else parts[-1]
            for name, parts in self._rows.items()
        }
        return self._last | self._means | rows
