"""A resumed epoch gives each item once, whatever makes the batches."""

import itertools
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import metaopt
from metaopt.cluster.sampler import Samplers, ShareSampler
from tests.support import jobs

ITEMS = range(25)


class TokenBudget:
    """Item i has 1 + i % 7 tokens. It draws one item past each batch, and counts by a pass."""

    def __init__(self, base):
        self.base = base

    def __iter__(self):
        batch = []
        for index in self.order():
            if sum(1 + i % 7 for i in [*batch, index]) > 12:
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def __len__(self):
        return sum(1 for _ in self)

    def order(self):
        return self.base


class SortedByLength(TokenBudget):
    def order(self):
        return sorted(self.base, key=lambda index: index % 7)


BATCHING = {
    "fixed": lambda sampler: {"sampler": sampler, "batch_size": 3},
    "tokens": lambda sampler: {"batch_sampler": TokenBudget(sampler)},
    "sorted": lambda sampler: {"batch_sampler": SortedByLength(sampler)},
    "slices": lambda sampler: {
        "sampler": BatchSampler(sampler, 3, False),
        "batch_size": None,
        "collate_fn": torch.tensor,
    },
}


def loader_of(sampler, batching, kind=DataLoader, workers=0, **options):
    options |= {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata calls it.
    return kind(torch.arange(len(ITEMS)).numpy(), **BATCHING[batching](sampler), **options)


def run_from(cluster, folder, resume=None, saves=(), epochs=2, iterate=True, **options):
    """Returns (epoch, this rank's items, a random number) for each step. Saves after `saves`.

    `options` describe the loader. The state of a stateful one is saved and restored too.
    """
    run, sampler = jobs.compose(cluster, jobs.Job()), cluster.sampler(ITEMS, seed=3)
    loader, steps, first = loader_of(sampler, **options), [], 0
    stateful = isinstance(loader, StatefulDataLoader)

    def save(name):
        if name in saves:
            with cluster.samplers.preserved():
                extra = (first + len(steps), loader.state_dict() if stateful else None)
            metaopt.save(folder / str(name), *run, extra)

    if resume is not None:
        first, state = metaopt.load(folder / str(resume), *run)
        if stateful and state:
            loader.load_state_dict(state)
    save("start")
    for epoch in range(sampler.epoch, epochs):
        for batch in cluster.iterate(loader) if iterate else loader:
            own = [] if cluster.replaying else batch.tolist()
            steps.append((epoch, own, None if cluster.replaying else torch.rand(()).item()))
            save(first + len(steps))
        save(f"epoch {epoch}")
    return first, steps


def check_resumes(cluster, folder, **options):
    """From each stop, and again one step later, the batches are those of the unbroken run."""
    _, whole = run_from(cluster, folder, **options)
    last = sum(epoch == 0 for epoch, *_ in whole)
    stops = ["start", 1, last, "epoch 0"]
    assert run_from(cluster, folder, saves=stops, **options)[1] == whole
    for stop in stops:
        first, steps = run_from(cluster, folder, stop, saves=[2] if stop == 1 else [], **options)
        assert steps == whole[first:], stop
    assert run_from(cluster, folder, 2, **options)[1] == whole[2:]
    items = torch.tensor([item for epoch, own, _ in whole if epoch == 0 for item in own])
    assert sorted(cluster.gather(items).tolist()) == list(ITEMS)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("batching", BATCHING)
def test_any_batch_sampler_resumes_with_the_same_batches(cluster, tmp_path, batching, kind):
    check_resumes(cluster, tmp_path, batching=batching, kind=kind)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [
        {"batching": "tokens"},
        {"batching": "tokens", "persistent_workers": True},
        {"batching": "tokens", "kind": StatefulDataLoader},
        {"batching": "fixed", "kind": StatefulDataLoader, "snapshot_every_n_steps": 2},
    ],
    ids=["tokens", "persistent", "stateful tokens", "stateful"],
)
def test_workers_that_fetch_ahead(cluster, tmp_path, options):
    check_resumes(cluster, tmp_path, workers=1, **options)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("workers", "stops"), [(0, ["start", 2, 9, "epoch 0"]), (1, ["start", 2])])
def test_a_stateful_loader_in_a_plain_loop(cluster, tmp_path, workers, stops):
    options = {"batching": "fixed", "kind": StatefulDataLoader, "iterate": False}
    _, whole = run_from(cluster, tmp_path, saves=stops, workers=workers, **options)
    sampler = ShareSampler(len(ITEMS), 0, 1, True, 3)
    assert [item for _, own, _ in whole for item in own] == [*sampler, *sampler]
    for stop in stops:
        first, steps = run_from(cluster, tmp_path, stop, workers=workers, **options)
        assert [step[:2] for step in steps] == [step[:2] for step in whole[first:]]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("batching", ["fixed", "sorted"])
def test_an_epoch_on_three_sizes_of_job_gives_each_item_once(on_ranks, tmp_path, batching, kind):
    def part(cluster, resume, stop):
        saves = [stop] if stop else []
        first, steps = run_from(cluster, tmp_path, resume, saves, 1, batching=batching, kind=kind)
        own = [item for _, items, _ in steps[: stop and stop - first] for item in items]
        (tmp_path / f"items-{resume}-{cluster.rank}").write_bytes(bytes(own))

    on_ranks(1, part, resume=None, stop=1)
    on_ranks(3, part, resume=1, stop=2)
    on_ranks(2, part, resume=2, stop=None)
    assert sorted(b"".join(path.read_bytes() for path in tmp_path.glob("items-*"))) == list(ITEMS)


@given(st.integers(0, 40), st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=4)))
def test_ranks_that_advance_unequally_leave_exactly_the_rest(size, jobs):
    """Each inner list is one job: how many items each of its ranks uses before the checkpoint."""
    seen, saved = [], None
    for counts in [*jobs, [size, size]]:
        positions = []
        for rank, count in enumerate(counts):
            samplers = Samplers(rank, len(counts))
            if saved:
                samplers.restore(saved)
            sampler = samplers.add(ShareSampler(size, 0, 1, True, 0))
            left, indices = len(sampler), iter(sampler)
            seen += itertools.islice(indices, min(count, left))
            positions.append(samplers.positions())
        saved = positions
    assert sorted(seen) == list(range(size))


def test_a_position_of_version_1():
    """It had been resumed after 4 items, and then two ranks had used 3 each."""
    samplers = Samplers(0, 1)
    samplers.restore([{(20, True, 5): (7, 4, 3, True), (9, False, 0): (2, 0, 0, False)}] * 2)
    order = torch.randperm(20, generator=torch.Generator().manual_seed(5 * 1_000_003 + 7))
    assert list(samplers.add(ShareSampler(20, 0, 1, True, 5))) == order[10:].tolist()
    assert samplers.add(ShareSampler(9, 0, 1, False, 0)).epoch == 2


class Shifted(TokenBudget):
    def order(self):
        return (100 + index for index in self.base)


def one_ahead(loader):
    for batch, _ in itertools.pairwise(itertools.chain(loader, [None])):
        yield batch


UNKNOWN = {
    "a wrapper that fetches ahead": lambda c, s: c.iterate(one_ahead(loader_of(s, "fixed"))),
    "other indices": lambda c, s: c.iterate(DataLoader(range(200), batch_sampler=Shifted(s))),
    "a batch sampler in a plain loop": lambda c, s: iter(loader_of(s, "tokens")),
    "out of order": lambda c, s: c.iterate(loader_of(s, "fixed", workers=1, in_order=False)),
    "out of order in a plain loop": lambda c, s: iter(
        loader_of(s, "fixed", workers=1, in_order=False)
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", UNKNOWN)
def test_a_position_that_cannot_be_known_is_an_error_once_the_weights_are_safe(
    cluster, tmp_path, case
):
    run, sampler = jobs.compose(cluster, jobs.Job()), cluster.sampler(ITEMS, seed=4)
    next(batches := UNKNOWN[case](cluster, sampler))
    with pytest.raises(metaopt.CheckpointError, match="pass the DataLoader itself"):
        metaopt.save(tmp_path / "inside", *run, "saved")
    list(batches)
    metaopt.save(tmp_path / "between", *run)
    assert metaopt.load(tmp_path / "inside", *run) == "saved"
    with pytest.warns(metaopt.StrategyWarning, match="are left out"):
        list(sampler)


LOOPS = {
    "plain": lambda cluster, loader: loader,
    "in a wrapper": lambda cluster, loader: cluster.iterate(batch for batch in loader),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 2},
        {"workers": 1, "persistent_workers": True},
        {"workers": 1, "drop_last": True},
    ],
    ids=str,
)
def test_a_loop_that_iterate_does_not_count_gives_each_item_once(cluster, tmp_path, loop, options):
    """Two workers have fetched the whole epoch before the loop has its first batch."""
    run, sampler = jobs.compose(cluster, jobs.Job()), cluster.sampler(ITEMS, seed=5)
    loader = loader_of(sampler, "fixed", **options)

    def epoch(saves=()):
        batches = []
        for batch in LOOPS[loop](cluster, loader):
            batches += [] if cluster.replaying else [batch.tolist()]
            if len(batches) in saves:
                metaopt.save(tmp_path / str(len(batches)), *run)
        return batches

    whole = epoch(saves=[1])
    metaopt.save(tmp_path / "end", *run)
    metaopt.load(tmp_path / "1", *run)
    assert (sampler.epoch, epoch()) == (0, whole[1:])
    metaopt.load(tmp_path / "end", *run)
    assert sampler.epoch == 1


@pytest.mark.ranks(2, 3)
def test_a_loader_that_yields_less_than_its_length_ends_with_its_data(cluster):
    class Resumed(DataLoader):
        def __iter__(self):
            return itertools.islice(super().__iter__(), 4 + cluster.rank, None)

    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    stateful, again = (StatefulDataLoader(range(7)) for _ in range(2))
    list(itertools.islice(stateful, 4 + cluster.rank))
    again.load_state_dict(stateful.state_dict())
    for loader in (Resumed(range(7)), again):
        replays = [cluster.replaying for _ in cluster.iterate(loader)]
        assert replays == [False] * (3 - cluster.rank) + [True] * cluster.rank


@pytest.mark.ranks(2)
@pytest.mark.parametrize("second", ["before the load", "after the load", "for a moment"])
def test_a_second_sampler_of_the_same_data_has_its_own_position(cluster, tmp_path, second):
    run = jobs.compose(cluster, jobs.Job())
    train, evaluate = (cluster.sampler(ITEMS, seed=6) for _ in range(2))
    evaluate.set_epoch(9)
    if second == "for a moment":
        del evaluate
    batches = cluster.iterate(DataLoader(ITEMS, sampler=train))
    next(batches)
    metaopt.save(tmp_path, *run)
    rest = [batch.item() for batch in batches if not cluster.replaying]

    train = evaluate = None
    train = cluster.sampler(ITEMS, seed=6)
    evaluate = cluster.sampler(ITEMS, seed=6) if second == "before the load" else None
    metaopt.load(tmp_path, *run)
    metaopt.save(tmp_path, *run)  # A position is kept even if its sampler does not exist yet.
    metaopt.load(tmp_path, *run)
    evaluate = evaluate or cluster.sampler(ITEMS, seed=6)
    assert list(train) == rest
    assert evaluate.epoch == (0 if second == "for a moment" else 9)


def test_a_position_goes_to_the_newest_live_sampler():
    samplers = Samplers(0, 1)
    old = samplers.add(ShareSampler(5, 0, 1, True, 0))
    old.set_epoch(3)
    saved = samplers.positions()
    old.set_epoch(8)
    new = samplers.add(ShareSampler(5, 0, 1, True, 0))
    samplers.restore([saved])
    assert (old.epoch, new.epoch) == (8, 3)
