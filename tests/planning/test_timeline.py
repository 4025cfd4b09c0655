"""The clock, against schedules whose length can be worked out by hand."""

import random

import pytest

from metaopt.comm.rehearsal import Collective, Wait
from metaopt.meta.pipeline.schedule import Action
from metaopt.meta.pipeline.timetable import timetables
from metaopt.planning.prices import KernelTime, Prices, Transit
from metaopt.planning.timeline import INDEX, Hop, nothing_spent, run_together, steps_of, window_of
from metaopt.planning.timing import PARTS
from metaopt.planning.trace import Kernel


class AtFaceValue(Prices):
    """A kernel's `bytes` are its seconds on the device, and its `new_bytes` those on the host."""

    def kernel(self, kernel, in_update):
        return KernelTime(kernel.new_bytes, kernel.bytes)

    def collective(self, collective):
        return Transit(collective.bytes, len(collective.ranks) > 2)


def work(seconds, host=0.0):
    return Kernel("mm", "product", bytes=seconds, new_bytes=host)


def message(seconds, ranks=(0, 1)):
    return Collective("all_reduce", seconds, ranks)


def spent(trace, micro_batches=1):
    seconds = window_of([steps_of(trace, AtFaceValue(None, None))], micro_batches)
    return {part: each for part, each in zip(PARTS, seconds.tolist(), strict=True) if each}


def test_only_what_outlasts_the_work_beside_it_is_waited_for():
    trace = {"last backward": [sent := message(5), work(3), Wait(sent)], "update": [work(1)]}
    assert spent(trace) == {"products": 3, "communication": 2, "update": 1}


def test_collectives_take_turns_on_one_link_and_not_on_two():
    for ranks, seconds in (((0, 1), 7), ((0, 1, 2), 4)):
        first, second = message(3), message(4, ranks)
        events = [first, second, Wait(first), Wait(second)]
        assert spent({"last forward": events}) == {"communication": seconds}


def test_the_device_waits_for_a_slow_host_and_not_for_one_that_is_ahead():
    assert spent({"last forward": [work(1, host=3)] * 2}) == {"products": 2, "launches": 5}
    assert spent({"last forward": [work(9), work(1, host=3)]}) == {"products": 10}


def test_one_micro_batch_stands_for_all_before_the_last():
    trace = {"forward": [work(1)], "backward": [work(2)], "last backward": [work(4)]}
    assert spent(trace, micro_batches=5) == {"products": 4 * 3 + 4}


def test_any_trace_takes_between_its_longest_resource_and_the_sum_of_all():
    for seed in range(100):
        chance, events, pending = random.Random(seed), [], []
        for _ in range(30):
            events.append(work(chance.random()))
            if chance.random() < 0.4:
                pending.append(sent := message(2 * chance.random()))
                events.append(sent)
            if pending and chance.random() < 0.3:
                events.append(Wait(pending.pop(chance.randrange(len(pending)))))
        total = sum(spent({"last forward": [*events, *map(Wait, pending)]}).values())
        sums = [sum(e.bytes for e in events if isinstance(e, k)) for k in (Kernel, Collective)]
        assert max(sums) - 1e-9 <= total <= sum(sums) + 1e-9


@pytest.mark.parametrize("mode", ["GPipe", "1F1B"])
@pytest.mark.parametrize(("degree", "parts"), [(2, 1), (2, 4), (3, 7), (8, 32)])
def test_a_pipeline_of_equal_stages_has_the_textbook_bubble(mode, degree, parts):
    def step(entry):
        if not isinstance(entry, Action):
            return Hop(dict.fromkeys(entry.sends, 0.0), entry.receives)
        (seconds := nothing_spent())[INDEX["products"]] = 1 if entry.kind == "forward" else 2
        return seconds

    tables = timetables(mode, degree, degree, parts)
    seconds = run_together([list(map(step, table)) for table in tables])
    assert seconds[INDEX["products"]] == 3 * parts
    assert seconds[INDEX["pipeline"]] == 3 * (degree - 1)
