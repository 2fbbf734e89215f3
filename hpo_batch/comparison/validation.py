"""Find out whether validation's result depends on its batch size. This runs in the worker.

A few samples and the same samples twice over give the same mean, twice the sum, and each prediction twice.
In-batch negatives do not. Then the samples are validated in halves, which a statistic of the batch (a
ranking, the log of a mean) does not survive. A mean over tokens passes, whatever its weights are.
"""

import logging
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hpo_batch.comparison.subject import Subject
from hpo_batch.data.batches import DatasetSource
from hpo_batch.data.containers import copy_to, shapes_of, tensors_of
from hpo_batch.device.failures import drop_frames, headline, is_out_of_memory
from hpo_batch.patching import patched
from hpo_batch.records import Comparison
from hpo_batch.step.accumulation import rows_of, sample_count
from hpo_batch.step.user_loop import ShortLoader, Step

logger = logging.getLogger("hpo_batch.probe")

_SAMPLE_COUNTS = (8, 4, 2, 1)
_LONGEST_RECORD = 8  # a longer list holds predictions, and not the fields of a result
_ROUNDING = {"cpu": 2e-4, "cuda": 2e-3, "half": 2e-2}
_ROUNDING_NEAR_ZERO = 1e-6

Rows = tuple[int, ...]


class _Amount(NamedTuple):
    """A number or, for an array, the sum of its magnitudes."""

    size: int
    total: float


Result = dict[str, _Amount]


def compare_validation(subject: Subject, *, fitting_size: int) -> Comparison:
    """Compare batches that are not much larger than one that fits."""
    work, obstacle = subject.loop.work, ""
    unit = work.multiple_of if work.eval_data is None else 1
    counts = [count * unit for count in _SAMPLE_COUNTS if count * unit <= fitting_size] or [unit]
    for _ in subject.ways_to_run():
        for count in counts:
            try:
                return Comparison(difference=_Validations(subject, count).difference())
            except Exception as error:
                if not is_out_of_memory(error):
                    obstacle = obstacle or f"{count} samples twice over raised {headline(error)}"
                elif subject.is_as_given and count == counts[-1] and not obstacle:
                    raise
                drop_frames(error)
    logger.info("Validation could not be compared at two sizes: %s", obstacle)
    return Comparison(obstacle=obstacle)


class _Validations:
    """Validation on some of `count` samples, in batches of our choice."""

    def __init__(self, subject: Subject, count: int) -> None:
        self._subject, self._count = subject, count
        self._batch = _batch_maker(subject, count)
        self._result = cache(self._run)
        work = subject.loop.work
        self._is_epoch = bool(work.validate or work._score)  # its result is for all of its batches

    def difference(self) -> str:
        rows = tuple(range(self._count))
        once, twice = self._result(rows), self._result(rows * 2)
        # A time, or a draw that we cannot fix, is no number to compare.
        again = self._run(rows, seed=1)
        names = [
            n for n in once if n in twice and n in again and self._is_near(once[n].total, again[n].total)
        ]
        apart = self._result(rows, rows) if self._is_epoch else {}
        for name in names:
            if name in apart and not self._is_near(apart[name].total, twice[name].total):
                return _told(name, apart[name], f"in batches of {len(rows)}", twice[name], "in one batch")
            if not (self._is_epoch or self._may_be_doubled(once[name], twice[name])):
                return _told(name, once[name], f"for {len(rows)} samples", twice[name], "for them twice over")
        try:
            return self._difference_in_halves(names) if len(rows) > 1 else ""
        except Exception as error:  # the halves are smaller than any batch that validation will get
            logger.debug("Validation raised %r on halves of a batch of %d", error, len(rows))
            return ""

    def _difference_in_halves(self, names: list[str]) -> str:
        rows, half = tuple(range(self._count)), self._count // 2
        a, b = rows[:half], rows[half:]
        if len({_padding(self._batch(part), len(part)) for part in (a, b, rows)}) > 1:
            return ""
        results = [self._result(part) for part in (a, b, rows, a + rows, rows * 2)]
        apart = self._result(a, b) if self._is_epoch else {}
        last = self._run(rows)  # it differs for a running average
        for name in names:
            if not all(name in result for result in (*results, last)):
                continue
            first, second, both, uneven, twice = (result[name] for result in results)
            if not self._is_near(last[name].total, both.total):
                continue
            if name in apart and self._is_near(apart[name].total, both.total):
                continue
            if self._is_near(both.total, first.total + second.total):
                continue
            if both.size > 1:  # an array of a fixed size may hold means, each with its own weights
                is_coupled = first.size + second.size == both.size
            else:
                is_mean = self._is_near(both.total, twice.total)
                is_coupled = not (
                    is_mean and self._is_mean(first.total, second.total, both.total, uneven.total)
                )
            if is_coupled and math.isfinite(first.total + second.total):
                return (
                    f"{_called(name)} is {both.total:.5g} for {len(rows)} samples, which does not follow "
                    f"from {first.total:.5g} and {second.total:.5g} for their halves"
                )
        return ""

    def _is_mean(self, first: float, second: float, both: float, uneven: float) -> bool:
        """Whether the weights that give `both` also give `uneven`, which has the first half twice."""
        if any(self._is_near(both, part) and self._is_near(uneven, part) for part in (first, second)):
            return True
        if not min(first, second) < both < max(first, second):
            return False
        share = (second - both) / (second - first)
        return self._is_near(uneven, (2 * share * first + (1 - share) * second) / (1 + share))

    def _may_be_doubled(self, once: _Amount, twice: _Amount) -> bool:
        if twice.size == once.size and self._is_near(twice.total, once.total):
            return True
        if twice.size in (once.size, 2 * once.size):
            return self._is_near(twice.total, 2 * once.total)
        return twice.size != 4 * once.size  # a score for each pair of samples

    def _is_near(self, first: float, second: float) -> bool:
        subject = self._subject
        rounding = _ROUNDING["half" if subject.draws.has_half_precision else subject.loop.device.type]
        return math.isclose(first, second, rel_tol=rounding, abs_tol=_ROUNDING_NEAR_ZERO)

    def _run(self, *parts: Rows, seed: int = 0) -> Result:
        """One validation, with a batch for each part."""
        loop, batches = self._subject.loop, [self._batch(rows) for rows in parts]
        work, results = loop.work, list[Result]()

        def keep(function: Callable[..., object], *arguments: Any) -> None:
            results.append(dict(_amounts(function(*arguments))))

        def score(model: Any, loader: ShortLoader) -> object:
            assert work._score is not None
            with torch.no_grad():
                return work._score(model, (copy_to(batch, loop.device) for batch in loader))

        if epoch := score if work._score else work.validate:
            keeping = replace(work, evaluate=None, validate=partial(keep, epoch))
        else:
            assert work.evaluate is not None
            keeping = replace(work, evaluate=partial(keep, work.evaluate))
        loader = ShortLoader(map(Step, batches), len(parts[0]), sum(map(len, parts)), lambda: None)
        with patched(loop, "work", replace(keeping, keeps_outputs=False)), self._subject.one_pass(seed):
            loop.validate(loader)
        return results[0] if results else {}


def _batch_maker(subject: Subject, count: int) -> Callable[[Rows], Any]:
    """A batch of any of `count` samples. They are collated again, unless that would draw other values."""
    source = subject.sources.validation
    if isinstance(source, DatasetSource):
        samples = source.mixed_samples(count)
        first, second = (tensors_of(source.collated(samples)) for _ in range(2))
        if all(
            a.shape == b.shape and a.to_dense().equal(b.to_dense())
            for a, b in zip(first, second, strict=True)
        ):
            return lambda rows: source.collated([samples[row] for row in rows])
    batch = subject.varied(source.mixed_batch(count))
    if any(sample_count(source.batch(size)) != size for size in (count, count + 1)):
        raise ValueError("its first axis is not its samples")
    return partial(rows_of, batch, count)


def _padding(batch: Any, count: int) -> tuple[int, ...]:
    """Batches that are padded differently give predictions that cannot be added up."""
    return tuple(math.prod(shape) // count for shape in shapes_of(tuple(tensors_of(batch))).values())


def _amounts(result: Any, name: str = "") -> Iterator[tuple[str, _Amount]]:
    """The finite numbers and arrays in a result, by name."""
    if isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "biuf":
        result = torch.from_numpy(np.array(result, dtype=np.float64))
    if isinstance(result, torch.Tensor) and result.numel() != 1:
        yield name, _Amount(result.numel(), float(result.detach().abs().float().nan_to_num(0, 0, 0).sum()))
    elif isinstance(result, torch.Tensor | numbers.Real):
        if math.isfinite(value := float(result)):
            yield name, _Amount(1, value)
    elif isinstance(result, Mapping) or (is_dataclass(result) and hasattr(result, "__dict__")):
        for key, part in (result if isinstance(result, Mapping) else vars(result)).items():
            yield from _amounts(part, f"{name}[{key!r}]")
    elif isinstance(result, tuple):
        for index, part in enumerate(result):
            yield from _amounts(part, f"{name}[{index}]")
    elif isinstance(result, list) and len(result) <= _LONGEST_RECORD:
        for index, part in enumerate(result):  # a list of another length holds other things
            yield from _amounts(part, f"{name}[{index} of {len(result)}]")


def _called(name: str) -> str:
    return f"result{name}" if name else "the result"


def _told(name: str, first: _Amount, first_how: str, second: _Amount, second_how: str) -> str:
    verb = "is" if second.size == 1 else "adds up to"
    return f"{_called(name)} {verb} {first.total:.5g} {first_how}, and {second.total:.5g} {second_how}"
