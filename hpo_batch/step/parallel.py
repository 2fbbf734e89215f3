"""Training on several GPUs, described for one rank: how its model is wrapped, and what NCCL takes."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hpo_batch._torch.distributed import local_part
from hpo_batch._torch.fake import FakeTensor
from hpo_batch.errors import InvalidWorkload
from hpo_batch.memory.gpus import NCCL_BYTES
from hpo_batch.step.ddp_on_fakes import DDPOnFakes
from hpo_batch.units import MIB, format_bytes, parse_budget, positive_int

_GROUP_OPTIONS = ("process_group", "device_mesh", "mesh", "dp_mesh_dims")
_PLAIN = (bool, int, float, str, list, tuple, type(None))


class Parallel(ABC):
    """A strategy for data-parallel training.

    Attributes:
        world_size: The number of ranks.
        options: Those for torch's wrapper that differ from its defaults.
    """

    def __init__(
        self, wrapper: Callable[..., Any], world_size: int, nccl_reserve: float | str | None, options: Any
    ) -> None:
        name = f"hb.{type(self).__name__}"
        self.world_size = positive_int(world_size, f"{name}'s world size")
        self._nccl_bytes = None if nccl_reserve is None else _bytes_in(nccl_reserve)
        known = dict(list(inspect.signature(wrapper).parameters.items())[1:])
        for option, value in options.items():
            if option not in known:
                takes = ", ".join(other for other in known if other not in _GROUP_OPTIONS)
                raise InvalidWorkload(f"{name} has no option {option!r}. {wrapper.__name__} takes {takes}.")
            if option in _GROUP_OPTIONS and value is not None:
                raise InvalidWorkload(
                    f"Leave {option}= out of {name}, since one process stands for all ranks. For hybrid "
                    "sharding, give the number of ranks that share one copy. Tensor and pipeline parallelism "
                    "are not supported."
                )
        self.options = {key: value for key, value in sorted(options.items()) if value != known[key].default}

    def __repr__(self) -> str:
        options = "".join(f", {key}={_shown(value)}" for key, value in self.options.items())
        return f"{type(self).__name__}({self.world_size}{options})"

    def _reserve_bytes(self) -> int:
        """What NCCL will take on the GPU, outside the allocator."""
        default_bytes = NCCL_BYTES if self.world_size > 1 else 0
        return default_bytes if self._nccl_bytes is None else self._nccl_bytes

    def _nccl_shares(self, measured_bytes: int | None) -> tuple[int, int]:
        """What NCCL has yet to take, and the most that it holds. A live one began before it was measured."""
        if measured_bytes is None:
            return self._reserve_bytes(), 0
        return max((self._nccl_bytes or 0) - measured_bytes, 0), measured_bytes + NCCL_BYTES

    def _caveats(self, *, has_gpu: bool) -> Iterator[str]:
        """What makes an estimate unsure."""
        nccl = f"{format_bytes(self._reserve_bytes())} for NCCL (nccl_reserve=)"
        where = f"with {nccl} left free" if has_gpu else f"and the GPU needs {nccl} beside this budget"
        yield f"Sizes are for one rank of {self!r}, {where}."

    @abstractmethod
    def _place(self, model: nn.Module, device: torch.device, optimizers: Sequence[Optimizer]) -> None:
        """Put this rank's part of the model on the device. The optimizers are those that exist already."""

    def _wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        """The placed model, as the training loop sees it."""
        return model

    def _bucket_bytes(self, model: nn.Module) -> int:
        """What holds gradients beside each parameter's own."""
        return 0


class DDP(Parallel):
    """Each of ``world_size`` ranks wraps the model in ``DistributedDataParallel``.

    Args:
        nccl_reserve: What to leave free on the GPU for NCCL, in bytes or as ``"2GiB"``. By default 1.25 GiB,
            or what it is measured to take where the ranks check together.
        options: For ``DistributedDataParallel``, such as ``gradient_as_bucket_view=True``.

    >>> DDP(4, gradient_as_bucket_view=True)
    DDP(4, gradient_as_bucket_view=True)
    """

    def __init__(self, world_size: int, *, nccl_reserve: float | str | None = None, **options: Any) -> None:
        # These options name the rank's own GPU. All that matters here is that DDP then moves the inputs.
        self._moves_inputs = bool(options.pop("device_ids", None))
        options.pop("output_device", None)
        super().__init__(DistributedDataParallel, world_size, nccl_reserve, options)

    def _place(self, model: nn.Module, device: torch.device, optimizers: Sequence[Optimizer]) -> None:
        if not _is_fake(model):
            model.to(device)

    def _wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        if _is_container(model):
            for name, child in list(model.named_children()):
                if any(parameter.requires_grad for parameter in child.parameters()):
                    setattr(model, name, self._wrap(child, device))
            return model
        device_ids = [device] if self._moves_inputs and device.type != "cpu" else None
        wrapper = DDPOnFakes if _is_fake(model) else DistributedDataParallel
        return wrapper(model, device_ids, **self.options)

    def _bucket_bytes(self, model: nn.Module) -> int:
        if self.options.get("gradient_as_bucket_view"):
            return 0
        return sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)


class FSDP(Parallel):
    """The model is sharded over ``world_size`` ranks by ``fully_shard``: first its layers, then the whole.

    Args:
        wrap: The layers: a class, several classes, or a function ``module -> bool``.
        nccl_reserve: As for :class:`DDP`.
        options: For each call of ``fully_shard``, such as ``mp_policy`` and ``reshard_after_forward``.

    >>> FSDP(8, wrap=nn.TransformerEncoderLayer, reshard_after_forward=False)
    FSDP(8, reshard_after_forward=False)
    """

    def __init__(
        self,
        world_size: int,
        *,
        wrap: type[nn.Module] | Iterable[type[nn.Module]] | Callable[[nn.Module], bool] | None = None,
        nccl_reserve: float | str | None = None,
        **options: Any,
    ) -> None:
        from torch.distributed.fsdp import fully_shard

        super().__init__(fully_shard, world_size, nccl_reserve, options)
        self._layers = _checked_layers(wrap)

    def _place(self, model: nn.Module, device: torch.device, optimizers: Sequence[Optimizer]) -> None:
        """`fully_shard` moves one layer at a time, so the device never holds the whole model."""
        from torch.distributed.device_mesh import init_device_mesh

        # DTensor caches its results by mesh, and the name keeps ours apart from the user's.
        mesh = init_device_mesh(device.type, (self.world_size,), mesh_dim_names=("hpo_batch",))
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._shard(model, mesh)
        if any(parameter.is_meta for parameter in model.parameters()):
            _materialize(model, torch.device("cpu") if self._offloads() else device)
        for optimizer in optimizers:
            optimizer.state.clear()
            for group in optimizer.param_groups:
                group["params"] = [
                    model.get_parameter(names[id(p)]) if id(p) in names else p for p in group["params"]
                ]

    def _caveats(self, *, has_gpu: bool) -> Iterator[str]:
        yield from super()._caveats(has_gpu=has_gpu)
        yield "FSDP's side streams each have a cache of their own, so the allocator may reserve more."
        if self._offloads():
            yield "The shards that offload_policy keeps on the host are counted as if they were on the GPU."

    def _offloads(self) -> bool:
        return type(self.options.get("offload_policy")).__name__ == "CPUOffloadPolicy"

    def _shard(self, model: nn.Module, mesh: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        modules, wrap = list(dict.fromkeys(_children_first(model))), self._layers
        layers = [m for m in modules if (isinstance(m, wrap) if isinstance(wrap, tuple) else wrap(m))]
        if wrap and not layers:
            kinds = ", ".join(dict.fromkeys(type(module).__name__ for module in modules))
            raise InvalidWorkload(f"hb.FSDP's wrap= matches no module of the model, which has {kinds}.")
        for module in dict.fromkeys([*layers, *models_in(model)]):
            if not _is_container(module):
                fully_shard(module, mesh=mesh, **self.options)


def models_in(module: nn.Module) -> list[nn.Module]:
    """The module or, if it is only a container such as a `ModuleDict`, the models in it."""
    if not _is_container(module):
        return [module]
    return [model for child in module.children() for model in models_in(child)]


def refuse_wrapped(model: nn.Module) -> None:
    """Raise for a model that is spread over several devices already, and say what to write."""
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if isinstance(module, DistributedDataParallel):
            same = DDP(module.process_group.size(), **options_of(module))
            raise InvalidWorkload(
                "The model is wrapped in DistributedDataParallel already. Check before you wrap it, or write "
                f"hb.Workload(model.module, ..., parallel=hb.{same!r})."
            )
        if "FSDPModule" in kinds:
            layers = {type(m).__name__.removeprefix("FSDP") for m in module.modules() if _is_unit(m, module)}
            wrap = f", wrap=[{', '.join(sorted(layers))}]" if layers else ""
            raise InvalidWorkload(
                "The model is sharded by fully_shard already. Check before you shard it, or pass a function "
                "that builds it: hb.Workload(build_model, ..., "
                f"parallel=hb.FSDP({torch.distributed.get_world_size()}{wrap}))."
            )
        if "FullyShardedDataParallel" in kinds:
            raise InvalidWorkload(
                "FullyShardedDataParallel (FSDP1) is not supported. Train with fully_shard, and pass the "
                "plain model with parallel=hb.FSDP(n, wrap=...)."
            )
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise InvalidWorkload(
                "DataParallel is not supported. Train with DistributedDataParallel, and pass the plain model "
                "with parallel=hb.DDP(n)."
            )
        if "DeepSpeedEngine" in kinds:
            raise InvalidWorkload("DeepSpeed is not supported: only hb.DDP and hb.FSDP are.")
    if any(local_part(parameter) is not parameter for parameter in model.parameters()):
        raise InvalidWorkload(
            "The model's parameters are DTensors. Tensor and pipeline parallelism are not supported: only "
            "hb.DDP and hb.FSDP are, with a plain model."
        )


def options_of(wrapper: DistributedDataParallel) -> dict[str, Any]:
    """The wrapper's options that change what it allocates."""
    names = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")
    cap_mb = None if wrapper.bucket_bytes_cap_default else wrapper.bucket_bytes_cap / MIB
    return {name: getattr(wrapper, name) for name in names} | {"bucket_cap_mb": cap_mb}


def _is_unit(module: nn.Module, root: nn.Module) -> bool:
    return module is not root and any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def _is_container(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is nn.Module.forward


def _is_fake(model: nn.Module) -> bool:
    return any(isinstance(parameter, FakeTensor) for parameter in model.parameters())


def _children_first(module: nn.Module) -> list[nn.Module]:
    return [*(part for child in module.children() for part in _children_first(child)), module]


@torch.no_grad()
def _materialize(model: nn.Module, device: torch.device) -> None:
    """Give the shards of a model that was built on `meta` their memory, and harmless values."""
    real = {name: buffer for name, buffer in model.named_buffers() if not buffer.is_meta}
    model.to_empty(device=device)
    for shard in map(local_part, model.parameters()):
        shard.normal_(std=0.02) if shard.is_floating_point() else shard.zero_()
    for name, buffer in model.named_buffers():
        buffer.copy_(real[name]) if name in real else buffer.zero_()


def _checked_layers(wrap: Any) -> Any:
    """A tuple of classes, or a predicate."""
    if callable(wrap) and not isinstance(wrap, type | nn.Module):
        return wrap
    is_several = isinstance(wrap, Iterable) and not isinstance(wrap, str | nn.Module)
    kinds = () if wrap is None else tuple(wrap) if is_several else (wrap,)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise InvalidWorkload(
                "hb.FSDP's wrap= takes the classes of the layers, as in wrap=nn.TransformerEncoderLayer, or "
                f"a function module -> bool, not a {type(kind).__name__}."
            )
    return tuple(sorted(kinds, key=repr))  # a set's order would change the pickle


def _bytes_in(reserve: float | str) -> int:
    if reserve == 0:
        return 0
    parsed = parse_budget(reserve, "nccl_reserve")
    if parsed.is_share:
        raise InvalidWorkload(f'nccl_reserve must be a size, such as "2GiB", not {reserve!r}.')
    return parsed.bytes_of(0)


def _shown(value: object) -> str:
    """The same in every process, and with no tensor's values."""
    is_plain = isinstance(value, _PLAIN) and "tensor(" not in repr(value)
    return repr(value) if is_plain or is_dataclass(value) else f"<{type(value).__name__}>"
