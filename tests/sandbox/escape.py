"""For tests whose workload must tell them something through a file."""

from hpo_batch.sandbox.state import outside_sandbox


def really_write(path, text="", mode="w"):
    def write():
        with open(path, mode) as file:
            file.write(text)

    outside_sandbox(write)
