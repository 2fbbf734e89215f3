"""Another process that fills the first GPU. It calls the driver itself, and so starts at once."""

import ctypes
import subprocess
import sys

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
