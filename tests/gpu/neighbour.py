"""Another process that fills the first GPU. It calls the driver itself, and so starts at once."""

import ctypes
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager

PAGE_BYTES = 2 * 2**20


class Neighbour:
    """Holds all but `leaving` bytes of what is free, until the `with` block or this process ends."""

    def __init__(self, leaving):
        command = [sys.executable, "-I", __file__, str(leaving)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout.readline() == "ready\n"

    def leave(self):
        self._process.communicate()
        assert self._process.returncode == 0, "the neighbour was harmed"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process.returncode is None:
            self.leave()


@contextmanager
def neighbours_on_call():
    """For a step, which may start no process in a worker. It gets an address for `call_neighbour`."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with Neighbour(int(self.rfile.readline())):
                self.wfile.write(b"ready\n")
                self.rfile.read()

    with socketserver.UnixStreamServer("", Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()


@contextmanager
def call_neighbour(address, leaving):
    """It stays until the block or this process ends."""
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        line.sendall(b"%d\n" % leaving)
        assert line.recv(16) == b"ready\n"
        try:
            yield
        finally:
            line.shutdown(socket.SHUT_WR)
            line.recv(1)  # the other end closes when the neighbour has left


def _hold(leaving):
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if error := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with error {error}")

    context, address = ctypes.c_void_p(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    size = ctypes.c_size_t((free.value - leaving) // PAGE_BYTES * PAGE_BYTES)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    print("ready", flush=True)
    sys.stdin.read()
    call("cuMemFree_v2", address)


if __name__ == "__main__":
    _hold(int(sys.argv[1]))
