"""The ``doctor`` command. Each check ends as ok, skipped, warning or failed, and none changes the store."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import typer
from sqlalchemy import false, func, select, update
from sqlalchemy.exc import DBAPIError

from hpo_batch.cli import options, output
from hpo_batch.cli.output import Format, counted
from hpo_batch.cli.progress import working
from hpo_batch.errors import Error, StoreError
from hpo_batch.store.database import Database, NewerSchema, NoStore
from hpo_batch.store.mounts import network_file_system
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.stored_trials import stored_trials, why_trials_are_missing
from hpo_batch.store.schema import leases, results
from hpo_batch.units import format_bytes

CheckResult = tuple[str, str, str | None]  # the status, what was found, and the fix

_FIELDS = ("check", "status", "detail", "cure")
_WORKER_TIMEOUT_S = 120
_FIXES = {
    "device": "Name a visible device with --device or $HPO_BATCH_DEVICE. For a GPU, check the driver, "
    "$CUDA_VISIBLE_DEVICES, and that torch is a CUDA build.",
    "NVML": "Install NVIDIA's driver and nvidia-ml-py. A container needs NVIDIA's container toolkit.",
    "worker": "Check that this Python can start a process that imports torch, and that memory is free. "
    'Where processes are forbidden, pass isolation="inline".',
    "store": "Check --store or $HPO_BATCH_STORE, the login, and that the server is up. "
    "Until then studies warn once, and probe without it.",
}
_UNREADABLE_FILE = (
    "Check --store or $HPO_BATCH_STORE, and that you may read the file. If it is corrupt, move it away and "
    "restore an export with `hpo-batch import`. Until then studies warn once, and probe without it."
)
_NOT_WRITABLE = "Get the right to write there, or name another store. Until then new results are not shared."


def doctor(
    device: options.Device = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """Check the device, NVML, the worker and the store, and give the fix for each fault."""
    with working("Checking the device, NVML, the worker and the store", details=False):
        on_device = _run("device", lambda: _device(device))
        usable_device = "cpu" if on_device.status == "failed" else device
        found = [
            on_device,
            _run("NVML", lambda: _nvml(usable_device)),
            _run("worker", lambda: _worker(usable_device)),
            _run("store", lambda: _store(Database(store))),
        ]
    if output_format is Format.TABLE:
        output.print_grid([line for check in found for line in _lines(check)])
    else:
        output.print_records(found, output_format, _FIELDS, ())
    if any(check.status == "failed" for check in found):
        raise typer.Exit(1)


def _lines(check: AttrDict) -> list[tuple[str, str, str]]:
    first, *rest = check.detail.strip().splitlines()
    fix = [f"Fix: {check.cure}"] if check.cure else []
    return [(check.check, check.status, first), *(("", "", line) for line in (*rest, *fix))]


def _run(name: str, check: Callable[[], CheckResult]) -> AttrDict:
    try:
        result = check()
    except Exception as error:  # a broken install raises what it likes, and the other checks must still run
        result = "failed", str(error) if isinstance(error, Error) else repr(error), _FIXES[name]
    return AttrDict(zip(_FIELDS, (name, *result), strict=True))


def _device(name: str | None) -> CheckResult:
    from hpo_batch.device.select import named_device, open_device
    from hpo_batch.device.unused_gpu import find_unused_gpu

    device = open_device(name)
    environment = device.environment()
    title = device.name if environment.kind == "cpu" else f"{device.name} ({environment.device})"
    memory = f"{format_bytes(device.free_bytes())} free of {format_bytes(device.capacity_bytes())}"
    detail = f"{title}, {memory}, torch {environment.settings['torch']}"
    if device.name == "cpu" and named_device(name)[0] != "cpu" and (unused := find_unused_gpu()):
        return "warning", f"{detail}\n{unused.found}", unused.fix
    return "ok", detail, None


def _nvml(name: str | None) -> CheckResult:
    import pynvml
    import torch

    from hpo_batch.device.nvml import read_gpu
    from hpo_batch.device.select import open_device

    has_gpu = torch.cuda.is_available()
    device = open_device(name)
    is_needed = device.name != "cpu"
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if is_needed:
            return "warning", f"{error}. Reading the free memory then costs a CUDA context.", _FIXES["NVML"]
        return "skipped", f"{error}. The CPU does not need it.", None
    try:
        gpu_count = pynvml.nvmlDeviceGetCount()
        seen = f"driver {pynvml.nvmlSystemGetDriverVersion()}, {counted(gpu_count, 'GPU')}"
    finally:
        pynvml.nvmlShutdown()
    if gpu_count and not has_gpu:
        fix = "Install a CUDA build of torch that suits this driver, and check $CUDA_VISIBLE_DEVICES."
        return "warning", f"{seen}, but torch sees none.", fix
    if is_needed:
        gpu = read_gpu(device.identity())
        if gpu is None:
            return "warning", f"{seen}, but none is {device.name}.", _FIXES["NVML"]
        if gpu.exclusive:
            fix = 'Probe before this process first uses the GPU, or pass isolation="inline".'
            return "warning", f"{seen}. {device.name} admits one process at a time.", fix
    return "ok", seen, None


def _worker(device: str | None) -> CheckResult:
    import torch

    from hpo_batch.probe.prober import Prober
    from hpo_batch.step.workload import Workload

    work = Workload(
        lambda: torch.nn.Linear(8, 1),
        lambda batch_size: torch.ones(batch_size, 8),
        loss=lambda model, batch: model(batch).mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    )
    started = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        prober = Prober(store=Path(folder, "store.db"), device=device, timeout=_WORKER_TIMEOUT_S)
        limit = prober.probe(work, up_to=4)
    if not limit.max_batch:
        fix = "Raise or unset $HPO_BATCH_BUDGET, or free some of the device's memory."
        return "failed", f"Not even a tiny model fits in {format_bytes(limit.budget_bytes)}.", fix
    seconds = time.monotonic() - started
    return "ok", f"started, and trained a tiny model on {prober.device} in {seconds:.1f} s", None


def _store(database: Database) -> CheckResult:
    can_write = _can_write_file(database.path) if database.path else True
    try:
        with database.reading() as connection:
            count = connection.scalar(select(func.count()).select_from(results)) or 0
            detail = f"{database}, {counted(count, 'result')}"
            with warnings.catch_warnings(action="ignore"):
                stored_trials(connection)
            if reason := why_trials_are_missing(connection):
                return "warning", f"{detail}.", reason
            if not database.path:
                try:
                    connection.execute(update(leases).where(false()).values(token=leases.c.token))
                except DBAPIError:
                    can_write = False
    except NoStore as error:
        if not can_write:
            return "failed", f"{error} It cannot be made there.", _NOT_WRITABLE
        detail = f"{error} The first probe makes it."
    except NewerSchema as error:
        return "failed", str(error), "Upgrade hpo-batch on this machine."
    except StoreError as error:
        return "failed", str(error), _UNREADABLE_FILE if database.path else _FIXES["store"]
    if not can_write:
        return "warning", f"{detail}, read-only.", _NOT_WRITABLE
    if database.path and (kind := network_file_system(database.path)):
        fix = "Use PostgreSQL, or a local file on each node with `hpo-batch export` and `import`."
        return "warning", f"{detail.rstrip('.')}. It is on {kind}, where SQLite's locks can fail.", fix
    return "ok", detail, None


def _can_write_file(path: Path) -> bool:
    """Whether a file and its folder are writable. SQLite keeps its journal beside the file."""
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    is_free = not os.path.exists(path) or os.access(path, os.W_OK)
    return is_free and folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)
