"""Text of uneven length that needs no download: the docstrings of Python's standard library, as bytes."""

import functools
import importlib
import inspect
import random

import torch
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, LONGEST = 128, 128
PADDING, IGNORED = 0, -100
_MODULES = (
    *("argparse", "calendar", "collections", "configparser", "datetime", "decimal", "difflib", "fractions"),
    *("functools", "heapq", "inspect", "ipaddress", "logging", "pathlib", "random", "shutil", "statistics"),
    *("tarfile", "textwrap", "threading", "zipfile"),
)

Row = dict[str, torch.Tensor]


@functools.cache
def docstrings(count: int) -> tuple[list[Row], list[Row]]:
    """Up to `count` opening paragraphs for training, and a quarter as many for validation."""
    modules = [importlib.import_module(name) for name in _MODULES]
    members = [member for module in modules for member in vars(module).values()]
    members += [part for member in members if inspect.isclass(member) for part in vars(member).values()]
    texts = (member.__doc__ for member in members if inspect.isroutine(member) and member.__doc__)
    paragraphs = {" ".join(text.strip().partition("\n\n")[0].split()) for text in texts}
    ordered = sorted({text[:LONGEST] for text in paragraphs if text.isascii() and len(text) >= 8})
    random.Random(0).shuffle(ordered)
    rows = [{"input_ids": torch.tensor(list(text.encode()))} for text in ordered[: count + count // 4]]
    return rows[len(rows) // 5 :], rows[: len(rows) // 5]


def collate(rows: list[Row]) -> Row:
    """Pad on the right, where a causal model never looks, and leave the padding out of the loss."""
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=PADDING)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == PADDING, IGNORED)}
