"""One batch of the Trainer's evaluation loop, beside all that the loop collects for `compute_metrics`."""

import sys
from collections.abc import Iterable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from hpo_batch.data.containers import map_tensors, tensors_of

# Concatenating needs a second copy. On a GPU a third: the next batch may pin the segment of the one before.
_MORE_COPIES_TO_CONCATENATE = {"cpu": 1, "cuda": 2}
_NO_SUCH_TOKEN = 2**30


class Evaluation:
    """The evaluation of one data set. It is made from the user's trainer, and run on the worker's copy.

    Args:
        rows: The rows of predictions in an epoch; 0 if that is unknown.
        shows_growth: Let predictions pile up as they really do, so that the probe can warn of their bytes.
            Otherwise the whole epoch's are there from the start.
    """

    def __init__(self, trainer: Trainer, rows: int, *, shows_growth: bool) -> None:
        self._is_loss_only = trainer.compute_metrics is None or trainer.args.prediction_loss_only
        self._batches_kept = batches_kept(trainer)
        self._rows, self._shows_growth = rows, shows_growth or not rows
        self._kept: list[Any] = []

    def score(self, trainer: Trainer, model: Any, batches: Iterable[Any]) -> dict[str, Any]:
        """What batches of one size give. The Trainer averages their losses, even if each is a sum."""
        losses, magnitude = [], 0.0
        for batch in batches:
            loss, logits, _ = self._predict(trainer, model, batch)
            losses += [] if loss is None else [float(loss.mean())]
            # Padding differs from batch to batch, so only what has one row for each sample is added up.
            rows = [part for part in tensors_of(logits) if part.ndim in (1, 2) and part.is_floating_point()]
            magnitude += sum(float(part.abs().sum()) for part in rows if len(part) == find_batch_size(batch))
        return {"eval_loss": fmean(losses) if losses else None, "predictions": magnitude}

    def _predict(self, trainer: Trainer, model: Any, batch: Any) -> tuple[Any, Any, Any]:
        args = trainer.args
        if getattr(args, "predict_with_generate", False):
            # With no token that ends an answer, each gets as long as a trained model's may.
            given = {"max_length": args.generation_max_length, "num_beams": args.generation_num_beams}
            trainer._gen_kwargs = given | {"eos_token_id": _NO_SUCH_TOKEN}
        loss, logits, labels = trainer.prediction_step(model, batch, self._is_loss_only)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        return loss, logits, labels

    def run(self, trainer: Trainer, model: Any, batch: Any) -> Any:
        args = trainer.args
        logits, labels = self._predict(trainer, model, batch)[1:]
        main_input = getattr(trainer.model, "main_input_name", "input_ids")
        outputs = logits, labels, batch[main_input] if "inputs" in args.include_for_metrics else None
        if args.world_size > 1:  # every rank gets every rank's
            outputs = map_tensors(outputs, trainer.accelerator.gather)
        if self._batches_kept != 1:
            self._collect(outputs, find_batch_size(batch) * args.world_size, args)
        # The outputs outlive the next batch's forward pass, unless they have left for the host.
        return outputs if self._batches_kept != 1 or args.device.type == "cpu" else None

    def end_epoch(self) -> None:
        self._kept.clear()

    def _collect(self, outputs: Any, size: int, args: Any) -> None:
        rows = self._rows
        if self._batches_kept is not None:
            # On the CPU the first group's memory lives on in an array, until the second joins it.
            groups = 2 if args.device.type == "cpu" else 1
            rows = min(groups * self._batches_kept * size, rows or sys.maxsize)
        size_bytes = sum(part.nbytes for part in tensors_of(outputs)) * rows // size
        room = partial(torch.empty, size_bytes, dtype=torch.uint8, device=args.device)
        if self._batches_kept is None and self._shows_growth:
            self._kept.append(outputs)
        elif not self._kept or len(self._kept[0]) < size_bytes:
            self._kept.clear()
            self._kept.append(room())
        if args.eval_do_concat_batches:
            copies = [room() for _ in range(_MORE_COPIES_TO_CONCATENATE.get(args.device.type, 1))]
            del copies


def batches_kept(trainer: Trainer) -> int | None:
    """How many batches' predictions the device holds at once; None for all."""
    args = trainer.args
    if trainer.compute_metrics is None or args.prediction_loss_only or args.batch_eval_metrics:
        return 1
    if args.device.type == "cpu" and not args.eval_do_concat_batches:
        return None  # the arrays that they are moved to share their memory
    return args.eval_accumulation_steps or None
