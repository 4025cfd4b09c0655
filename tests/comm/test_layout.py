import torch
from hypothesis import given
from hypothesis import strategies as st

from metaopt.comm.layout import ALIGNMENT, balance, flat_view, is_dense, lay_out, pack

tensors = st.lists(st.tuples(st.integers(0, 60), st.sampled_from([torch.float32, torch.float64])))
cases = given(tensors, st.integers(1, 400), st.integers(1, 7), st.booleans())


def parts_of(tensors, bucket_bytes, ranks, keep_whole):
    sizes, dtypes = [size for size, _ in tensors], [dtype for _, dtype in tensors]
    owners = balance(sizes, ranks) if keep_whole else None
    layouts = lay_out(sizes, dtypes, bucket_bytes=bucket_bytes, ranks=ranks, owners=owners)
    parts = [
        (index, rank, part)
        for layout in layouts
        for position, index in enumerate(layout.members)
        for rank in range(ranks)
        if (part := layout.part(position, rank)) is not None
    ]
    return layouts, parts


@cases
def test_every_element_has_one_owner(tensors, bucket_bytes, ranks, keep_whole):
    _, parts = parts_of(tensors, bucket_bytes, ranks, keep_whole)
    for index, (size, _) in enumerate(tensors):
        own = [part for i, _, part in parts if i == index]
        assert [element for part in own for element in part] == list(range(size))
        assert len(own) == 1 or (size > 1 and not keep_whole)


@cases
def test_shares_are_even(tensors, bucket_bytes, ranks, keep_whole):
    layouts, parts = parts_of(tensors, bucket_bytes, ranks, keep_whole)
    loads = [sum(len(part) for _, owner, part in parts if owner == rank) for rank in range(ranks)]
    slack = max((size for size, _ in tensors), default=0) if keep_whole else len(layouts)
    assert max(loads) <= sum(loads) / ranks + slack


@cases
def test_a_bucket_has_one_dtype_and_keeps_to_its_size(tensors, bucket_bytes, ranks, keep_whole):
    for layout in parts_of(tensors, bucket_bytes, ranks, keep_whole)[0]:
        (dtype,) = {tensors[index][1] for index in layout.members}
        assert len(layout.members) == 1 or layout.spans[-1].stop * dtype.itemsize <= bucket_bytes
        assert 0 <= layout.size - layout.spans[-1].stop < ranks


@given(st.lists(st.integers(1, 10**4), min_size=1), st.integers(1, 99), st.integers(1, 7))
def test_one_odd_tensor_leaves_all_shards_and_their_gradients_aligned(sizes, odd, ranks):
    sizes = [odd, 2**15, *(ALIGNMENT * size for size in sizes)]
    (layout,), parts = parts_of([(size, torch.half) for size in sizes], 2**30, ranks, False)
    starts = [span.start for span in layout.spans] + [part.start for *_, part in parts]
    assert {start % ALIGNMENT for start in (*starts, *layout.bounds)} == {0}
    assert layout.size - sum(sizes) < ranks * ALIGNMENT


@given(st.permutations(range(3)))
def test_a_flat_view_follows_memory(order):
    tensor = torch.arange(30)[6:].view(2, 3, 4).permute(order)
    assert is_dense(tensor)
    assert not is_dense(tensor[:, ::3].expand(5, -1, -1, -1))
    assert flat_view(tensor, range(2, 5)).tolist() == [8, 9, 10]


@given(st.lists(st.integers(0, 50), max_size=40), st.integers(1, 30), st.integers(1, 100))
def test_runs_double_from_the_first_limit(costs, first, limit):
    runs = pack(costs, [0] * len(costs), limit, first)
    assert [index for run in runs for index in run] == list(range(len(costs)))
    for number, run in enumerate(runs):
        total, room = sum(costs[index] for index in run), min(first << number, limit)
        assert total <= room or len(run) == 1
        assert run[-1] + 1 == len(costs) or total + costs[run[-1] + 1] > room
