"""A scan leaves no trace, and is skipped only for the data set that it was made of."""

import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import gauss

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler, random_split

from hpo_batch.data.batches import batch_source

DRAWS = {
    "random": random.random,
    "numpy": np.random.rand,
    "torch": lambda: torch.rand(()).item(),
}


def seed_all():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)


def draw_all():
    return [draw() for draw in DRAWS.values()]


class Augmented(Dataset):
    def __init__(self, between):
        self.between = between

    def __len__(self):
        return 30

    def __getitem__(self, index):
        self.between()
        torch.manual_seed(int(np.random.randint(100)))  # as to crop an image and its mask alike
        sample = torch.ones(random.randint(1, 9) + int(torch.randint(9, ())) + int(abs(gauss(0, 5))))
        noise = torch.randn_like(sample) + torch.empty(1).uniform_() + torch.distributions.Beta(1, 1).sample()
        return torch.nn.functional.dropout(sample + noise)


def test_a_scan_does_not_touch_the_draws_of_another_thread():
    seed_all()
    drawn = []
    with ThreadPoolExecutor(1) as other:
        drawn.append(other.submit(draw_all).result())
        dataset = Augmented(lambda: drawn.append(other.submit(draw_all).result()))
        batch_source(DataLoader(dataset, collate_fn=pad_sequence))
    drawn.append(draw_all())
    seed_all()
    assert len(drawn) > 30
    assert drawn == [draw_all() for _ in drawn]


def test_a_scan_draws_the_same_sizes_beside_other_threads(monkeypatch):
    def lengths(between):
        return len(batch_source(DataLoader(Augmented(between), collate_fn=torch.cat)).batch(30))

    monkeypatch.setattr(threading, "active_count", lambda: 1)
    alone = lengths(int)
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    assert lengths(float) == alone


READS = []


def build(scale=1, storage=list, extra=0):
    """As an objective does in every trial: a new class, new tensors and new functions."""

    class Texts(Dataset):
        def __init__(self, lengths, transform):
            self.lengths, self.transform, self.cache = lengths, transform, {}

        def __len__(self):
            return len(self.lengths)

        def __getitem__(self, index):
            READS.append(index)
            return self.cache.setdefault(index, self.transform(torch.ones(int(self.lengths[index]))))

    lengths = storage([3 + index % 5 + extra * (index == 123) for index in range(300)])
    texts = Texts(lengths, lambda text: text.repeat(scale if len(text) == 3 else 1))
    return DataLoader(
        Subset(texts, range(300)), shuffle=True, collate_fn=partial(pad_sequence, batch_first=True)
    )


def longest(loader):
    return batch_source(loader).batch(2).shape[1]


@pytest.mark.parametrize("storage", [list, torch.tensor, np.array, lambda lengths: list(map(str, lengths))])
def test_a_data_set_that_is_built_anew_is_not_read_again_unless_it_differs(storage):
    assert longest(build(storage=storage)) == 7
    build(storage=storage).dataset[5]
    before = len(READS)
    assert longest(build(storage=storage)) == 7
    assert len(READS) - before <= 0.02 * 300
    assert longest(build(storage=storage, extra=50)) == 56
    assert longest(build(storage=storage, scale=10)) == 30


def test_a_sample_that_is_changed_in_place_is_noticed():
    rows = [{"ids": [1] * (3 + index % 5)} for index in range(300)]
    loader = DataLoader(
        rows, collate_fn=lambda some: pad_sequence([torch.tensor(r["ids"]) for r in some], True)
    )
    assert longest(loader) == 7
    rows[200]["ids"] += [1] * 40
    assert longest(loader) == 43


def test_a_file_that_has_grown_is_noticed(tmp_path):
    class Files(Dataset):
        def __init__(self, folder):
            self.folder = folder

        def __len__(self):
            return 100

        def __getitem__(self, index):
            return torch.ones(len((self.folder / f"{index}.txt").read_text()))

    for index in range(100):
        (tmp_path / f"{index}.txt").write_text("x" * (3 + index % 5))
    collate = partial(pad_sequence, batch_first=True)
    assert longest(DataLoader(Files(tmp_path), collate_fn=collate)) == 7
    (tmp_path / "50.txt").write_text("x" * 40)
    assert longest(DataLoader(Files(tmp_path), collate_fn=collate)) == 40


def test_a_studys_own_files_in_a_data_sets_root_cause_no_scan_and_a_sample_does(tmp_path, monkeypatch):
    class Files(Dataset):
        def __init__(self):
            self.root = str(tmp_path)

        def __len__(self):
            return 100

        def __getitem__(self, index):
            READS.append(index)
            return torch.ones(len(Path(self.root, f"{index}.txt").read_text()))

    monkeypatch.chdir(tmp_path)
    for index in range(100):
        (tmp_path / f"{index}.txt").write_text("x" * (3 + index % 5))
    collate = partial(pad_sequence, batch_first=True)
    assert longest(DataLoader(Files(), collate_fn=collate)) == 7
    for name in ("study.db", "slurm-7.out", "lightning_logs/version_1/metrics.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("trial 1")
    before = len(READS)
    assert longest(DataLoader(Files(), collate_fn=collate)) == 7
    assert len(READS) - before <= 2
    (tmp_path / "50.txt").write_text("x" * 40)
    assert longest(DataLoader(Files(), collate_fn=collate)) == 40


def test_a_data_sets_own_way_to_pickle_is_not_run_and_hides_no_state():
    class Closing(Dataset):
        def __init__(self, length):
            self.rows = [3] * 50 + [length] + [4] * 49

        def __len__(self):
            return 100

        def __getitem__(self, index):
            return torch.ones(self.rows[index])

        def __getstate__(self):
            self.rows.clear()
            return {}

    collate = partial(pad_sequence, batch_first=True)
    assert [longest(DataLoader(Closing(length), collate_fn=collate)) for length in (3, 9)] == [4, 9]


class Texts(Dataset):
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        logging.getLogger("reads").warning("%d", index)
        return torch.ones(int(self.lengths[index]))


class Transformed(Dataset):
    def __init__(self, split, is_reversed=False):
        self.split, self.is_reversed = split, is_reversed

    def __len__(self):
        return len(self.split)

    def __getitem__(self, index):
        return self.split[len(self) - 1 - index if self.is_reversed else index] * 2


WAYS_TO_LOAD_A_SPLIT = {
    "subset": lambda part: {"dataset": part},
    "sampler": lambda part: {"dataset": part.dataset, "sampler": SubsetRandomSampler(part.indices)},
    "transformed": lambda part: {"dataset": Transformed(part)},
    "folds": lambda part: {"dataset": ConcatDataset(random_split(part, [0.5, 0.3, 0.2]))},
    "transformed folds": lambda part: {"dataset": Transformed(ConcatDataset(random_split(part, [0.5, 0.5])))},
    "not its own keys": lambda part: {"dataset": Transformed(part, is_reversed=True)},
}


@pytest.mark.parametrize("way", WAYS_TO_LOAD_A_SPLIT)
def test_a_new_split_reads_few_samples_again_and_has_its_own_heaviest_batch(way, caplog):
    whole = Texts(torch.randint(1, 50, (3000,), generator=torch.Generator().manual_seed(len(way))))
    whole.lengths[7], seen = 200, set()
    for seed in range(6):
        part, _ = random_split(whole, [0.6, 0.4], torch.Generator().manual_seed(seed))
        options = WAYS_TO_LOAD_A_SPLIT[way](part)
        caplog.clear()
        batch = batch_source(DataLoader(**options, batch_size=8, collate_fn=pad_sequence)).batch(8)
        reads = [record.args[0] for record in caplog.records]
        assert len(batch) == whole.lengths[part.indices].max()
        assert set(part.indices) >= set(reads)
        assert sum(index in seen for index in reads) < 80 or way == "not its own keys"
        seen.update(reads)
