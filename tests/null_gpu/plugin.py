"""The pytest plugin behind the `null_gpu` marker.

The library must be preloaded, so a marked test is sent to a second pytest, the fork server. That imports
the test's file and forks. The fork sets the GPUs' variables, runs the test and sends back its reports.
All forks get their probes' workers from one of the package's own fork servers, whose start takes seconds.
"""

import atexit
import gc
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import pytest

import hpo_batch
from tests import fork_server, null_gpu

_STOP_SECONDS = 10
_REPLIED = 77  # the exit code of a fork that has sent its reports; a test might exit with 0


class Request(NamedTuple):
    nodeid: str
    modules: list[str]
    settings: dict
    following: str | None  # the next test, if it is to run in the same fork


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run null_gpu tests here, on this machine's GPU")
    parser.addoption("--null-gpu-server", type=int, metavar="FD", help="internal: serve marked tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "null_gpu(gpu, mib, count, ...): runs on the null GPU")
    if (descriptor := config.getoption("--null-gpu-server")) is not None:
        config.pluginmanager.register(Server(config, descriptor))
    elif not config.getoption("--real-gpu"):
        config.pluginmanager.register(Client(config))


def settings_of(item):
    """The settings of a test's markers, or None if it has none."""
    markers = list(item.iter_markers("null_gpu"))
    if not markers:
        return None
    settings = {name: value for marker in reversed(markers) for name, value in marker.kwargs.items()}
    if hasattr(item, "callspec") and "gpu" in item.callspec.params:
        settings["gpu"] = item.callspec.params["gpu"]
    return settings


class Client:
    """The side of the pytest that the user started."""

    def __init__(self, config):
        self.config = config
        self.missing = null_gpu.missing()
        self.servers = {}  # one for each `env`

    def runs_elsewhere(self, item):
        return settings_of(item) is not None and not self.missing

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if settings_of(item) is not None:
            leave = pytest.fail if os.environ.get("CI") else pytest.skip
            leave(f"The CUDA tests are left out: the null GPU needs {self.missing}")

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item):
        return self.runs_elsewhere(item) or None  # the fork keeps the time

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not self.runs_elsewhere(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self.run(item, nextitem):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        # Fixtures of earlier tests end here, as they would have after this test.
        item.session._setupstate.teardown_exact(nextitem)
        return True

    def run(self, item, nextitem):
        settings = settings_of(item)
        shares = nextitem and nextitem.path == item.path and settings_of(nextitem) == settings
        following = nextitem.nodeid if settings.pop("shared", False) and shares else None
        env, modules = settings.pop("env", {}), [item.module.__name__, *settings.pop("imports", ())]
        if (key := frozenset(env.items())) not in self.servers:
            self.servers[key] = ServerProcess(self.config, env)
        try:
            self.servers[key].connection.send(Request(item.nodeid, modules, settings, following))
            reply = self.servers[key].connection.recv()
        except (EOFError, OSError):
            self.servers.pop(key).stop()
            reply = "The null GPU's fork server ended. Its errors are on standard error."
        if isinstance(reply, str):
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", reply, "call")]
        return [self.config.hook.pytest_report_from_serializable(config=self.config, data=d) for d in reply]

    def pytest_unconfigure(self):
        for server in self.servers.values():
            server.stop()


class ServerProcess:
    def __init__(self, config, env):
        self.folder = Path(tempfile.mkdtemp(prefix="null-gpu-"))
        self.connection, theirs = Pipe()
        capture = config.getoption("capture")
        command = [sys.executable, "-m", "pytest", "-qq", "-p", "no:cacheprovider", f"--capture={capture}"]
        command += [f"--null-gpu-server={theirs.fileno()}", f"--basetemp={self.folder / 'tests'}"]
        command += [f"--tb={config.getoption('tbstyle')}"]
        with theirs:
            self.process = subprocess.Popen(
                command,
                cwd=config.rootpath,
                env=null_gpu.environment(self.folder) | {"PYTEST_ADDOPTS": ""} | env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=None if capture == "no" else subprocess.DEVNULL,
            )

    def stop(self):
        self.connection.close()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


class Server:
    """The side of the pytest that has the library preloaded. It never starts CUDA itself."""

    def __init__(self, config, descriptor):
        os.set_inheritable(descriptor, False)
        self.config = config
        self.connection = Connection(descriptor)
        self.folder = Path(os.environ["NULLGPU_STATE"]).parents[1]
        self.tally = Path(os.environ["NULLGPU_STATE"] + ".contexts")  # of processes that are no test's
        self.reports = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self):
        return True  # each fork collects its own file: a second collection would lose conftest's fixtures

    def pytest_runtest_logreport(self, report):
        self.reports.append(self.config.hook.pytest_report_to_serializable(config=self.config, report=report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        while request := self.receive():
            self.import_ahead(["torch._dynamo", *request.modules])  # every optimizer imports the first
            workers = fork_server.start()
            if pid := os.fork():
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if code != _REPLIED:
                    self.connection.send(f"The test's process on the null GPU ended with code {code}.")
                continue
            try:
                fork_server.borrow(workers)
                self.run_tests(session, request)
                os._exit(_REPLIED)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        fork_server.stop()
        os._exit(0)

    def receive(self):
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return None

    def import_ahead(self, modules):
        gc.disable()
        with pytest.MonkeyPatch.context() as patch:
            # So that a library which asks for torch.cuda.is_available() on import does not start CUDA.
            patch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
            for module in modules:
                importlib.import_module(module)
            for name in hpo_batch.__all__:
                getattr(hpo_batch, name)  # each is imported at its first use
        gc.freeze()  # a collection in a fork would copy every page
        gc.enable()

    def run_tests(self, session, request):
        os.environ.update(null_gpu.variables(tempfile.mkdtemp(dir=self.folder), **request.settings))
        items = {item.nodeid: item for item in session.perform_collect([request.nodeid.partition("::")[0]])}
        while request:
            item, self.reports = items[request.nodeid], []
            item.ihook.pytest_runtest_protocol(item=item, nextitem=items.get(request.following))
            if not request.following:
                atexit._run_exitfuncs()
            self.connection.send("A fork server has started CUDA." if self.tally.exists() else self.reports)
            request = request.following and self.receive()
