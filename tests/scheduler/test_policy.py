"""Random histories of a host, played against the pure policy. The host keeps its own books, as the oracle."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count

import pytest

from hpo_batch.scheduler import policy
from hpo_batch.scheduler.policy import Entry, Process

GPUS = {"small": 60, "large": 100}


@dataclass(eq=False)
class Trial:
    process: Process
    name: str
    is_alone: bool
    check: Entry | None = None  # while it checks
    wanted: dict = field(default_factory=dict)  # while that check waits
    reserved: tuple | None = None  # GPU and bytes

    def bytes_on(self, gpu):
        probing = self.check.size_bytes if self.check and self.check.device == gpu else 0
        trains = self.reserved and self.reserved[0] == gpu and not self.wanted
        return max(probing, self.reserved[1] if trains else 0)


class Host:
    """Each method is one event. `poll` is what a waiting check does, and `watch` what a monitor does."""

    def __init__(self, seed):
        self.random, self.clock, self.seen = random.Random(seed), count(1), Counter()
        self.processes, self.trials, self.idle = [Process(id=f"p{n}") for n in range(4)], [], set()

    def live(self):
        return [trial for trial in self.trials if not trial.process.is_stopped]

    def one(self, trials):
        return self.random.choice(trials) if trials else None

    def publish(self, trial, **changes):
        trial.check = trial.process.entries[trial.check.id] = replace(trial.check, **changes)

    def begin(self, trial, since, wanted):
        trial.check = Entry(
            id=trial.name, process=trial.process.id, group=trial.name, since=since, is_alone=trial.is_alone
        )
        trial.wanted = wanted
        self.idle.discard(trial.process.id)
        self.poll(trial)

    def check(self):
        if process := self.one([each for each in self.processes if not each.is_stopped]):
            trial = Trial(process, f"t{next(self.clock)}", is_alone=self.random.random() < 0.3)
            gpus, size = self.random.choice([["small"], ["large"], [*GPUS]]), self.random.randint(1, 70)
            self.trials.append(trial)
            self.begin(trial, next(self.clock), {gpu: min(size, GPUS[gpu]) for gpu in gpus})

    def check_again(self):
        if trial := self.one([each for each in self.live() if each.reserved and not each.check]):
            self.begin(trial, 0, {trial.reserved[0]: self.random.randint(1, GPUS[trial.reserved[0]])})

    def attempt(self):
        if trial := self.one([each for each in self.live() if each.check and not each.wanted]):
            trial.wanted = {trial.check.device: self.random.randint(1, GPUS[trial.check.device])}
            self.poll(trial)

    def poll(self, trial):
        entries = policy.live_entries(self.processes)
        for gpu, size in trial.wanted.items():
            if not policy.blockers(trial.check, gpu, size, GPUS[gpu], entries):
                self.publish(trial, device=gpu, size_bytes=size, wants={})
                trial.wanted = {}
                return True
        self.publish(trial, device="", size_bytes=0, wants=trial.wanted)
        self.seen["waits"] += 1
        return False

    def train(self):
        if trial := self.one([each for each in self.live() if each.check and not each.wanted]):
            entry = trial.process.entries.pop(trial.name)
            trial.check, trial.reserved = None, (entry.device, trial.bytes_on(entry.device))
            reservation = replace(entry, id=f"{trial.name}!", size_bytes=trial.reserved[1], is_training=True)
            trial.process.entries[reservation.id] = reservation

    def finish(self, trial=None):
        if trial := trial or self.one([each for each in self.live() if not each.wanted]):
            self.trials.remove(trial)
            for name in (trial.name, f"{trial.name}!"):
                trial.process.entries.pop(name, None)

    def go_idle(self):
        self.idle.add(self.random.choice(self.processes).id)

    def stop(self):
        self.random.choice(self.processes).is_stopped = True

    def kill(self):
        dead = self.processes.pop(self.random.randrange(len(self.processes)))
        self.trials = [trial for trial in self.trials if trial.process is not dead]
        self.processes.append(Process(id=f"p{next(self.clock)}+"))

    def watch(self):
        entries, lapsed = policy.live_entries(self.processes), False
        for trial in self.live():
            idle_s = policy.IDLE_S if trial.process.id in self.idle else policy.IDLE_S - 1
            if trial.reserved and policy.has_lapsed(trial.process.entries[f"{trial.name}!"], idle_s, entries):
                assert trial.process.id in self.idle
                del trial.process.entries[f"{trial.name}!"]
                trial.reserved, lapsed = None, True
                self.seen["lapses"] += 1
        return lapsed

    def settle(self):
        """Every process polls, in any order, until nothing changes."""
        while True:
            waiting = [trial for trial in self.live() if trial.wanted]
            self.random.shuffle(waiting)
            if not any(
                [self.watch(), *(self.poll(trial) and self.assert_within_gpus() for trial in waiting)]
            ):
                return

    def assert_within_gpus(self):
        for gpu, capacity in GPUS.items():
            assert sum(trial.bytes_on(gpu) for trial in self.live()) <= capacity
        return True

    def is_at_work(self, trial):
        return not trial.wanted and (trial.check or (trial.reserved and trial.process.id not in self.idle))


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_live_reservations_never_exceed_a_gpu_and_nobody_waits_while_nothing_trains(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 150):
        host = Host(seed)
        events = [host.check, host.attempt, host.train, host.finish] * 4
        events += [host.check_again, host.check_again, host.go_idle, host.go_idle, host.stop, host.kill]
        for _ in range(60):
            host.random.choice(events)()
            host.assert_within_gpus()
            if host.random.random() < 0.5:  # else the next event comes before anyone has polled
                host.settle()
                if any(trial.wanted for trial in host.live()):
                    assert any(map(host.is_at_work, host.live())), seed
        while host.live():  # and everyone's turn comes
            host.settle()
            host.finish(next(trial for trial in host.live() if not trial.wanted))
        seen += host.seen
    assert seen["waits"] > 1000 and seen["lapses"] > 20


def entry(name, since, **fields):
    return Entry(id=name, process=name, group=name, since=since, **fields)


def test_a_later_trial_goes_ahead_only_if_it_leaves_room_for_the_line():
    holder, large, small = entry("a", 1, device="gpu", size_bytes=50), entry("b", 2), entry("c", 3)
    assert policy.blockers(small, "gpu", 30, 100, [holder, large]) == []
    large = replace(large, wants={"gpu": 90})
    assert policy.blockers(small, "gpu", 30, 100, [holder, large]) == [holder, large]
    assert policy.blockers(small, "gpu", 10, 100, [large]) == []
    assert policy.blockers(large, "gpu", 90, 100, [replace(small, wants={"gpu": 30})]) == []


def test_of_two_that_have_published_the_same_bytes_each_sees_the_other():
    both = [entry(name, since, device="gpu", size_bytes=60) for since, name in enumerate("ab")]
    assert [policy.blockers(each, "gpu", 60, 100, both) for each in both] == [both[1:], both[:1]]


def test_a_trials_next_check_waits_until_its_reservation_fits_again():
    check, other = entry("a", 0, wants={"gpu": 10}), entry("b", 1, device="gpu", size_bytes=50)
    reservation = replace(check, id="a!", wants={}, device="gpu", size_bytes=60, is_training=True)
    assert policy.blockers(check, "gpu", 10, 100, [check, reservation, other]) == [other]
