"""A Lightning trainer of our own, with the user's settings, whose loops we run one batch at a time."""

import copy
import numbers
import shutil
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import DataLoader

from hpo_batch.data.containers import map_tensors
from hpo_batch.errors import UsageError, tolerating
from hpo_batch.integrations.lightning.distributed import Rank
from hpo_batch.patching import patched
from hpo_batch.step.counters import Clock, Count
from hpo_batch.step.first_steps import LONGEST_TRAINING

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
# The length of our trainer's epoch: more updates than a probe makes.
_UPDATES = 1000
_FLAGS = {"validation": "validating", "test": "testing", "predict": "predicting"}


def package_of(trainer: Any) -> Any:
    for kind in type(trainer).__mro__:
        for package in _PACKAGES:
            if kind.__name__ == "Trainer" and kind.__module__.startswith(f"{package}."):
                return import_module(package)
    raise UsageError(f"trainer must be a Lightning Trainer, not a {type(trainer).__name__}.")


def overrides(pl: Any, owner: Any, hook: str) -> bool:
    return bool(pl.utilities.model_helpers.is_overridden(hook, owner))


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """What a trainer does to a step. It is sent to the worker in the trainer's place."""

    kind: type
    precision: Any
    converts_weights: bool
    has_logger: bool
    arguments: dict[str, Any]
    rank: Rank | None
    folder: str = field(default_factory=partial(tempfile.mkdtemp, prefix="hpo-batch-"))  # for what hooks save

    def __post_init__(self) -> None:
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    @classmethod
    def of(cls, trainer: Any, callbacks: list[Any]) -> "TrainerSettings":
        pl, precision = package_of(trainer), copy.copy(trainer.precision_plugin)
        if getattr(precision, "scaler", None) is not None:
            precision.scaler = None  # it holds a few scalars and reads them, which a trace cannot follow
        scheduler = pl.callbacks.GradientAccumulationScheduler
        schedules = [each.scheduling for each in callbacks if isinstance(each, scheduler)]
        counts = [trainer.accumulate_grad_batches, *(n for each in schedules for n in each.values())]
        algorithm = trainer.gradient_clip_algorithm
        return cls(
            kind=pl.Trainer,
            precision=precision,
            converts_weights=type(precision).convert_module is not pl.plugins.Precision.convert_module,
            has_logger=bool(trainer.loggers),
            rank=Rank.of(pl, trainer),
            arguments={
                "accumulate_grad_batches": max(counts),
                "gradient_clip_val": trainer.gradient_clip_val,
                "gradient_clip_algorithm": algorithm and algorithm.value,
                "max_epochs": trainer.max_epochs or (1000 if trainer.max_steps == -1 else -1),
                "max_steps": -1 if trainer.max_steps == -1 else max(trainer.max_steps, _UPDATES),
                "default_root_dir": trainer.default_root_dir,
            },
        )

    @property
    def package(self) -> Any:
        return import_module(next(name for name in _PACKAGES if self.kind.__module__.startswith(f"{name}.")))

    @property
    def autocast(self) -> torch.dtype | None:
        return _AUTOCAST.get(self.precision.precision)

    def quiet_trainer(self, device: torch.device, folder: str) -> Any:
        precision = copy.copy(self.precision)
        if hasattr(precision, "device"):
            precision.device = device.type
        pl = self.package
        environments = import_module(f"{pl.__name__}.plugins.environments")
        folders = dict.fromkeys(("log_dir", "root_dir", "save_dir"), folder)
        logger = type("DummyLogger", (pl.loggers.logger.DummyLogger,), folders)
        with patched(pl.utilities.rank_zero.rank_zero_module.log, "disabled", True):
            return self.kind(
                accelerator=device.type,
                devices=1 if device.index is None else [device.index],
                plugins=[precision, environments.LightningEnvironment()],  # also under Slurm
                logger=logger() if self.has_logger else False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                **self.arguments,
            )


def _skip_step(*_: object, **__: object) -> None:
    """No lambda, since a hook that saves a checkpoint pickles it with the scheduler's state."""


def _reduced(values: list[Any], reduce_fx: Any) -> Any:
    if hasattr(metric := values[-1], "compute"):  # of torchmetrics
        value = metric.compute()
        metric.reset()
        return value
    name = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    reductions: dict[str, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}
    return reductions.get(name, fmean)([float(value) for value in values])


class Runner:
    """A module attached to our trainer. The tests train through each private API that this uses."""

    def __init__(self, settings: TrainerSettings, model: Any, datamodule: Any, device: torch.device) -> None:
        self._folder = tempfile.mkdtemp(dir=settings.folder)
        self.trainer = trainer = settings.quiet_trainer(device, self._folder)
        self.device, self._pl, self._rank = device, settings.package, settings.rank
        self.module = self._pl.utilities.compile._maybe_unwrap_optimized(model)
        self._loop, self._call = trainer.fit_loop.epoch_loop, self._pl.trainer.call
        trainer.state.fn = self._pl.trainer.states.TrainerFn.FITTING
        trainer.state.status = self._pl.trainer.states.TrainerStatus.RUNNING
        trainer.training = True
        self._epochs = Clock(trainer.max_epochs if trainer.max_epochs > 0 else LONGEST_TRAINING)
        self._evaluates_with_gradients = False
        self._training_modes: dict[Any, bool] = {}
        trainer.strategy.connect(self.module)
        trainer._data_connector.attach_data(self.module, datamodule=datamodule)

    @contextmanager
    def set_up(self) -> Iterator[list[Any]]:
        """Run the hooks that build the data and the layers, and give the module's own callbacks.

        On exit, it lets go of the module and the data module.
        """
        if self._rank:
            self._rank.apply_to(self._pl, self.trainer.strategy)
        callbacks = self.hook("configure_callbacks") or []
        self._place_modules()
        self.trainer._data_connector.prepare_data()
        if self.trainer.datamodule is not None:
            self.trainer.datamodule.setup(stage=self.trainer.state.fn)
        self.hook("setup", stage=self.trainer.state.fn)
        self._call._call_configure_model(self.trainer)
        self.trainer.precision_plugin.convert_module(self.module)
        yield list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
        self.module.trainer = None
        if self.trainer.datamodule is not None:
            self.trainer.datamodule.trainer = None

    def start(
        self, batch_size: int, loaders: dict[str, Any], validation_sets: int
    ) -> list[torch.optim.Optimizer]:
        """`loaders` has those that the module looks into, by the trainer's names for them."""
        trainer, batch_count = self.trainer, _UPDATES * self.trainer.accumulate_grad_batches
        if self._rank:
            self._rank.as_first().apply_to(self._pl, trainer.strategy)
            if self._rank.syncs_batch_norm:
                self._pl.plugins.TorchSyncBatchNorm().apply(self.module)
        for part in self._place_modules():
            vars(part)["log"] = self._log
        loader: DataLoader[int] = DataLoader(range(batch_count * batch_size), batch_size)  # type: ignore[arg-type]
        for loop, name in ((trainer.fit_loop, "train_dataloader"), (self._loop.val_loop, "val_dataloaders")):
            loop._combined_loader = self._pl.utilities.CombinedLoader(loaders.get(name, loader))
        trainer.fit_loop.max_batches, self._loop.val_loop._max_batches = (
            batch_count,
            [batch_count] * validation_sets,
        )
        trainer._default_root_dir = self._folder
        trainer.strategy.setup_optimizers(trainer)
        for config in trainer.lr_scheduler_configs:  # a short schedule that the module steps would run out
            config.scheduler.step = _skip_step
        for hook in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
            self.hook(hook)
        self._training_modes = {part: part.training for part in self.module.modules()}
        return list(trainer.optimizers)

    def step_counts(self) -> list[object]:
        """The dicts that hold the parts of `global_step`."""
        automatic, manual = self._loop.automatic_optimization, self._loop.manual_optimization
        return [vars(automatic.optim_progress.optimizer.step.total), vars(manual.optim_step_progress.total)]

    def count_epochs(self) -> None:
        """From now on, `current_epoch` notes the numbers that it is compared with."""
        self.trainer.fit_loop.epoch_progress.current.completed = Count(self._epochs.now, self._epochs)

    def next_epoch(self, finetuning: list[Any]) -> bool:
        """Go on to the next epoch that the module or a fine-tuning callback singles out, if any."""

        def run(*hooks: Callable[[], object]) -> None:
            for hook in hooks:
                with tolerating(Exception, doing="changing epochs after a few steps"):
                    hook()

        callbacks = [partial(each.on_train_epoch_start, self.trainer, self.module) for each in finetuning]
        run(*callbacks if not self._epochs.now else (), partial(self.hook, "on_train_epoch_end"))
        if has_next := self._epochs.advance_epoch():
            self.count_epochs()
            run(*callbacks, partial(self.hook, "on_train_epoch_start"))
        return has_next

    def step_through(self, wrapper: Any) -> None:
        """Under DDP, Lightning calls each step from within the wrapper's forward pass."""
        if self._rank:
            self.trainer.strategy.model = wrapper

    def hook(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._call._call_lightning_module_hook(self.trainer, name, *args, **kwargs)

    def transfer(self, batch: Any, loader_index: int = 0) -> Any:
        owners = (self.module, self.trainer.datamodule)
        if any(overrides(self._pl, owner, "on_before_batch_transfer") for owner in owners):
            batch = self.module._on_before_batch_transfer(map_tensors(batch, torch.Tensor.cpu), loader_index)
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)

    def forward(self, batch: Any, index: int) -> tuple[torch.Tensor | None, dict[str, Any]]:
        """The loss for backward, and the outputs for `on_train_batch_end`."""
        result = self._loop.automatic_optimization._training_step(self._arguments(batch, index))
        return result.closure_loss, result.asdict()

    def zero_grad(self) -> None:
        self._loop.automatic_optimization._make_zero_grad_fn(0, self.trainer.optimizers[0])()

    def closure(self, batch: Any, index: int) -> Callable[[], Any]:
        """Forward, `zero_grad` and backward."""
        optimization, optimizer = self._loop.automatic_optimization, self.trainer.optimizers[0]
        return optimization._make_closure(self._arguments(batch, index), optimizer, 0)  # type: ignore[no-any-return]

    def optimizer_step(self, index: int, closure: Callable[[], Any]) -> None:
        self._loop.automatic_optimization._optimizer_step(index, closure)

    def run_batch(self, batch: Any, index: int) -> Any:
        """A whole update. With accumulation, a second pass runs beside the first one's gradients."""
        if not self.module.automatic_optimization:
            return self._loop.manual_optimization.run(self._arguments(batch, index))
        accumulates = self.trainer.accumulate_grad_batches > 1
        if accumulates:
            self.closure(batch, index)()
        optimization, optimizer = self._loop.automatic_optimization, self.trainer.optimizers[0]
        return optimization.run(optimizer, int(accumulates), self._arguments(batch, index))

    def evaluate_batch(self, stage: str, batch: Any, index: int, loader_index: int | None) -> Any:
        """A batch of "validation", "test" or "predict". `loader_index` is None for a lone loader.

        Lightning switches gradients off once for the whole epoch, so a hook that switches them on lasts.
        """
        with torch.set_grad_enabled(self._evaluates_with_gradients):
            if not getattr(self.trainer, _FLAGS[stage]):
                setattr(self.trainer, _FLAGS[stage], True)
                self._restore_training_modes()  # the first hook decides which parts leave them
                for hook in ("model_eval", "start", "epoch_start"):
                    self.hook(f"on_{stage}_{hook}")
            loop = self._loop.val_loop
            keywords = loop._build_kwargs(self.transfer(batch, loader_index or 0), index, loader_index)
            self.hook(f"on_{stage}_batch_start", *keywords.values())
            arguments = loop._build_step_args_from_hook_kwargs(keywords, f"{stage}_step")
            outputs = self._call._call_strategy_hook(self.trainer, f"{stage}_step", *arguments)
            self.hook(f"on_{stage}_batch_end", outputs, *keywords.values())
            self._evaluates_with_gradients = torch.is_grad_enabled()
        return outputs

    def end_evaluation(self) -> None:
        """Let the hooks undo what those at validation's start have done, such as a swap of weights."""
        if self.trainer.validating:
            with torch.set_grad_enabled(self._evaluates_with_gradients):
                with tolerating(Exception, doing="ending a validation of a few samples"):
                    self.hook("on_validation_end")
                if overrides(self._pl, self.module, "on_validation_model_train"):
                    self.hook("on_validation_model_train")
        self.trainer.training, self._evaluates_with_gradients = True, False

    def evaluate_epoch(self, stage: str, batches: Iterable[Any], loader_index: int | None) -> dict[str, Any]:
        """What the module logs over batches of one size, reduced as Lightning would."""
        logged: dict[str, tuple[list[Any], Any]] = {}

        def log(name: str, value: Any, *args: Any, reduce_fx: Any = "mean", **options: Any) -> None:
            self._log(name, value)
            logged.setdefault(name, ([], reduce_fx))[0].append(value)

        with ExitStack() as stack:
            for part in self._place_modules():
                stack.enter_context(patched(part, "log", log))
            for index, batch in enumerate(batches):
                self.evaluate_batch(stage, batch, index, loader_index)
            with tolerating(Exception, doing="ending an epoch of a few samples"):
                self.hook(f"on_{stage}_epoch_end")
            self.end_evaluation()
        return {name: _reduced(*entry) for name, entry in logged.items()}

    def _restore_training_modes(self) -> None:
        for part, is_training in self._training_modes.items():
            part.training = is_training

    def _place_modules(self) -> list[Any]:
        """Tell each LightningModule its device, as `fit` does before it moves any weights."""
        parts = [part for part in self.module.modules() if isinstance(part, self._pl.LightningModule)]
        for part in parts:
            part._device = self.device
        return parts

    def _arguments(self, batch: Any, index: int) -> Any:
        return self._loop._build_kwargs(OrderedDict(), batch, index)

    def _log(self, name: str, value: object, *_: object, **__: object) -> None:
        """Lightning's own reads the value, which a trace cannot follow."""
        if isinstance(value, torch.Tensor):
            self.trainer.callback_metrics[name] = value.detach().clone()
        elif isinstance(value, numbers.Real):
            self.trainer.callback_metrics[name] = torch.tensor(float(value))
