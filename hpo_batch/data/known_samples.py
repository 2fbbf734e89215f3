"""What earlier scans have read of a data set, for a scan of another part of it, as after `random_split`."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from hpo_batch.data.containers import Shapes


@dataclass
class KnownSamples:
    """By each sample's key in the whole data set.

    Attributes:
        samples: Those that the latest scan has kept.
        was_cut_short: Whether a scan ran out of time, which a later one would too.
    """

    shapes: dict[Hashable, Shapes] = field(default_factory=dict)
    samples: dict[Hashable, Any] = field(default_factory=dict)
    was_cut_short: bool = False
    _distinct: dict[object, Shapes] = field(default_factory=dict)

    def add(self, name: Hashable, shapes: Shapes) -> None:
        """Most samples have the shapes of many others, and share one record of them."""
        self.shapes[name] = self._distinct.setdefault(tuple(shapes.items()), shapes)
