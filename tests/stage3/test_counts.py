"""What a step launches beside FSDP2's, in a rehearsal."""

from tests.support.fresh import elsewhere
from tests.test_benchmarks import benchmark_modules
from tests.test_counts import calls_in_a_step


def growth(name):
    """What four further blocks add in operations and collectives. And reads before the update."""
    (counts,) = benchmark_modules("counts")
    (few, few_alone), (many, many_alone) = (
        [counts.count(build, depth=depth) for build in (counts.CONTENDERS[name], counts.plain)]
        for depth in (2, 6)
    )
    operations = (many.operations - many_alone.operations) - (few.operations - few_alone.operations)
    return operations, many.collectives - few.collectives, many.early_reads


def test_a_block_costs_no_more_than_under_fsdp2():
    ours, theirs = (elsewhere(growth, name) for name in ("metaopt stage 3", "FSDP2"))
    assert ours[0] <= theirs[0]
    assert ours[1:] == theirs[1:] == (3 * 4, 0)


def test_a_step_on_1024_ranks_makes_few_more_python_calls_than_on_8():
    few, many = (elsewhere(calls_in_a_step, 3, ranks, False) for ranks in (8, 1024))
    assert many <= 1.2 * few
