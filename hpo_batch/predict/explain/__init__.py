"""Say where a batch's memory goes, and what each change to the training would give."""

from hpo_batch.data.batches import ShortBatch
from hpo_batch.errors import InvalidWorkload, UsageError
from hpo_batch.memory.gpus import find_gpu
from hpo_batch.predict.changes import Change
from hpo_batch.predict.explain.options import LeftOut, Options
from hpo_batch.predict.explain.peak import Peak
from hpo_batch.predict.explain.result import Explanation, Option
from hpo_batch.predict.explain.sizer import open_sizer
from hpo_batch.probe.worker import require_workload
from hpo_batch.records import Task
from hpo_batch.step.workload import Workload, has_validation
from hpo_batch.units import positive_int

__all__ = ["Explanation", "explain"]

_NOT_MEASURED = (
    "These figures are traced, and not measured. Only hb.Prober or hb.check shows that a size is safe."
)
_NO_VALIDATION = "They are for training. Validation is left out."


def explain(
    work: Workload, batch_size: int, gpu: str | None = None, budget: float | str | None = None
) -> Explanation:
    """Find the largest tensors at a batch's peak, and trace each change that could make it fit.

    No change is applied to ``work``. It needs no GPU, and uses no store.

    Args:
        gpu: A GPU of the catalogue, as for :func:`estimate`. By default the device that ``Prober()`` probes.
        budget: Without ``gpu``, as for ``Prober``, less its margin. Beside ``gpu``, as for :func:`estimate`.

    Raises:
        WorkloadError: The workload is at fault, whatever the size.
    """
    require_workload(work)
    size = positive_int(batch_size, "batch_size")
    if size % work.multiple_of:
        raise UsageError(
            f"The workload has multiple_of={work.multiple_of}, and {size} is no multiple of that."
        )
    model = None if gpu is None else find_gpu(gpu)
    found: dict[Change, Option | LeftOut] = {}
    with open_sizer(work, size, model, budget) as sizer:
        try:
            trace = sizer.labelled_trace(size)
        except ShortBatch as short:
            raise InvalidWorkload(
                f"data returns only {short.available} samples when it is asked for {size}. Explain a smaller "
                "batch, or let it repeat its samples."
            ) from None
        if trace.error and not sizer.worker.trace(Task()).error:
            raise InvalidWorkload(f"At batch {size} the step raises, whatever the memory: {trace.error}")
        answer, caveats = sizer.size(Task(), size), [_NOT_MEASURED, *sizer.caveats]
        options = Options(work, size, trace, answer)
        found |= options.on_this_device(sizer)
    found |= options.on_other_devices(sizer, model, budget)  # by now this device is free for them
    peak = None if trace.error else Peak(trace)
    return Explanation(
        batch_size=size,
        device=sizer.name,
        budget_bytes=sizer.allowed_bytes,
        max_batch=answer.max_batch,
        bytes=answer.size_bytes,
        fits=answer.fits,
        tensors=peak.tensors() if peak else (),
        options=tuple(each for each in found.values() if isinstance(each, Option)),
        left_out={change: str(each) for change, each in found.items() if isinstance(each, LeftOut)},
        caveats=tuple(dict.fromkeys([*caveats, *([_NO_VALIDATION] if has_validation(work) else [])])),
        _step=peak.step() if peak else (),
        _up_to=sizer.up_to,
    )
