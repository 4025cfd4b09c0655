"""Each private name of torch that metaopt uses still exists, and does what metaopt relies on."""

import ast
import contextlib
import importlib
import io
import re
import types
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from metaopt import compat
from metaopt import torch_private as private
from tests.support import jobs
from tests.support.fresh import elsewhere
from tests.support.injections import Penalty

aten = torch.ops.aten


def test_every_name_of_the_module_is_used_by_a_test_here():
    tree = ast.parse(Path(private.__file__).read_text(encoding="utf-8"))
    names = {node.name for node in tree.body if hasattr(node, "name")}
    names |= {node.targets[0].id for node in tree.body if isinstance(node, ast.Assign)}
    public = {name for name in names if name[0] != "_"} - {"Function"}
    assert public == set(re.findall(r"\bprivate\.(?!_)(\w+)", Path(__file__).read_text("utf-8")))


# Tensors


def test_versions_count_edits_through_views_but_not_through_data():
    x = torch.zeros(3)
    x[1:].add_(1)
    x.data.add_(1)
    assert (private.version(x), private.versions([x, x.clone()])) == (1, [1, 0])


def test_an_operators_arguments_get_their_names():
    named = private.named_arguments(aten.add.Tensor, (1, 2), {"alpha": 3})
    assert named == {"self": 1, "other": 2, "alpha": 3}


def test_views_share_a_storage_and_know_their_base():
    x = torch.zeros(4)
    assert not private.shares_memory(x)
    view = x[1:][1:]
    assert private.shares_memory(x)
    assert private.base_of(view) is private.base_of(x) is x
    assert private.storage_identity(view) == private.storage_identity(x) != 0
    assert private.storage_identity(x.clone()) != private.storage_identity(x)
    assert private.storage_identity(x.to_sparse()) == 0


def test_a_tensor_that_is_loaded_on_the_meta_device_knows_its_place_in_the_file():
    values = torch.arange(5, dtype=torch.uint8) + 100
    torch.save([torch.ones(9), values], file := io.BytesIO())
    _, blank = torch.load(io.BytesIO(file.getvalue()), map_location="meta")
    assert list(file.getvalue()[private.offset_in_file(blank) :][:5]) == values.tolist()


def test_a_captured_tensor_can_be_written_outside_a_transform():
    def function(x):
        with private.outside_transforms():
            captured.add_(1)
        return x.sum()

    captured = torch.zeros(())
    torch.func.grad(function)(torch.ones(2))
    assert captured == 1


def test_a_transform_and_a_trace_are_noticed():
    def function(x):
        seen.append(private.is_transforming())
        return x.sum()

    seen, x = [], torch.ones(2)
    for run in (function, torch.func.grad(function), torch.vmap(function)):
        run(x)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        function(x)
    assert seen == [False, True, True, True]


def test_the_schema_says_which_tensors_an_operator_writes():
    a, b = torch.ones(1), torch.ones(1)
    calls = [
        (aten.add.Tensor, (a, b), {}),
        (aten.add_.Tensor, (a, b), {}),
        (aten.add.out, (a, a), {"out": b}),
        (aten._foreach_mul_.Scalar, ([a, b], 2), {}),
    ]
    written = [list(map(id, private.written_by(*call))) for call in calls]
    assert written == [[], [id(a)], [id(b)], [id(a), id(b)]]


def test_the_operations_that_read_no_values_take_a_tensor_first():
    for packet in private.READ_NO_VALUES:
        assert packet.default._schema.arguments[0].name == "self"


class Recording(private.HollowTensor):
    calls = []

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        cls.calls.append(op)
        return args[0]


def test_a_hollow_tensor_has_a_form_and_sees_what_autograd_does_to_it():
    leaf = torch.ones(3, 2).T.requires_grad_()
    leaf.grad = hollow = Recording(leaf)
    assert (hollow.shape, hollow.stride(), hollow.dtype) == (leaf.shape, (1, 2), leaf.dtype)
    leaf.sum().backward()
    assert Recording.calls[-1] is aten.add_.Tensor


def test_a_hollow_tensor_can_be_made_from_a_shape():
    class Hollow(private.HollowTensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    tensor = private.new_hollow(Hollow, (2, 3), torch.int8, torch.device("cpu"))
    assert (type(tensor), tensor.stride(), tensor.dtype) == (Hollow, (3, 1), torch.int8)


def test_a_function_can_run_its_own_code_on_a_subclass():
    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    seen, x, weight = [], torch.ones(3, 1, 2).as_subclass(Noting), torch.ones(6, 2)
    attention = private.without_overrides(nn.functional.multi_head_attention_forward)
    attention(x, x, x, 2, 1, weight, None, None, None, False, 0.0, weight[:2], None)
    assert "linear" in seen
    assert "multi_head_attention_forward" not in seen


def test_autograd_numbers_its_nodes_in_the_order_in_which_it_makes_them():
    start = private.graph_position()
    second = (first := torch.ones(2, requires_grad=True).exp()).sin()
    positions = [private.graph_position(each) for each in (first, second, None)]
    assert positions == [start, start + 1, start + 2]


def test_backward_says_which_node_it_is_running():
    seen, y = [], torch.ones((), requires_grad=True).exp()
    y.grad_fn.register_prehook(lambda _: seen.append(private.position_in_backward()))
    y.sin().backward()
    assert (seen, private.position_in_backward()) == ([private.graph_position(y)], None)


def test_both_runs_of_a_checkpoint_are_noticed():
    def function(x):
        seen.append(private.is_in_checkpoint())
        return x.sin()

    seen, x = [], torch.ones((), requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        function(x)
    checkpoint(function, x, use_reentrant=False).backward()
    assert seen == [False, True, True]


def test_a_node_says_which_custom_function_has_made_it():
    second = Penalty.apply(first := torch.ones(2, requires_grad=True).exp())
    assert private.function_and_position(first.grad_fn) == (None, private.graph_position(first))
    assert private.function_and_position(second.grad_fn)[0] is Penalty


def test_new_hooks_on_tensors_can_be_noted():
    noted, x = [], torch.ones(2, requires_grad=True)
    with private.noting_tensor_hooks(noted.append):
        x.register_hook(torch.neg)
    x.register_hook(torch.exp2)
    x.sum().backward()
    assert (len(noted), x.grad.tolist()) == (1, [0.5, 0.5])


def test_the_hooks_of_a_module_can_be_counted():
    (module := nn.Tanh()).register_forward_pre_hook(print)
    with module.register_forward_hook(print):
        assert private.count_forward_hooks(module) == 2
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(print)
    assert (private.count_forward_hooks(module), private.count_hooks(module)) == (1, 3)


def test_a_checkpoint_can_keep_inputs_of_one_class_from_the_hooks(on_ranks):
    def keep(cluster):
        class Kept(torch.Tensor):
            pass

        private.keep_in_checkpoints(Kept)
        packed, x = [], torch.ones(2, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(packed.append, packed.pop):
            for tensor in (x, x.as_subclass(Kept), x):
                checkpoint(torch.sin, tensor, use_reentrant=False)
        assert [type(t) for t in packed if t.numel()] == [torch.Tensor] * 2

    on_ranks(1, keep, keep=False)


def test_a_custom_functions_forward_can_be_told_from_other_code_with_no_gradient():
    class Asking(Penalty):
        @staticmethod
        def forward(context, x):
            return x * private.is_in_custom_forward()

    assert Asking.apply(torch.ones(())) == 1
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not private.is_in_custom_forward()


def test_every_custom_function_can_be_surrounded(on_ranks):
    def surround(cluster):
        def run(function, apply, args):
            seen.append(function)
            return apply(*args)

        seen, x = [], torch.ones(2, requires_grad=True)
        private.surround_custom_functions(run)
        checkpoint(Penalty.apply, x, use_reentrant=False).sum().backward()
        assert set(seen) == {Penalty}
        assert x.grad.tolist() == pytest.approx([1.02, 1.02])

    on_ranks(1, surround, keep=False)


def test_a_subclass_can_be_marked_as_a_parameter():
    hollow = Recording(torch.ones(1))
    assert not isinstance(hollow, nn.Parameter)
    private.mark_as_parameter(hollow)
    assert isinstance(hollow, nn.Parameter)


def test_an_assignment_of_a_subclass_to_data_is_seen(on_ranks):
    def run(cluster):
        del importlib.import_module("metaopt.stage3.tensor")._DATA_CHECK  # It holds the one kernel.
        seen, plain = [], torch.ones(1)
        _kept = private.check_data_assignments(lambda *pair: seen.append(list(map(type, pair))))
        plain.data = torch.zeros(1)
        plain.data = Recording(plain)
        assert seen == [[torch.Tensor, Recording]]

    on_ranks(1, run, keep=False)


def test_the_functions_of_subclasses_can_be_turned_off():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise LookupError

    x = torch.ones(2).as_subclass(Refusing)
    with pytest.raises(LookupError):
        x.sum()
    with private.without_subclass_functions():
        assert x.sum() == 2


def test_a_dispatch_mode_sees_the_kernels_of_backward():
    class Watch(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    seen, loss = [], torch.ones((), requires_grad=True).tanh()
    with Watch():
        loss.backward()
    assert aten.tanh_backward.default in seen


def test_trees_keep_their_containers():
    tree = {"a": (x := torch.ones(1), 2), "b": [None, y := torch.zeros(1)]}
    assert list(map(id, private.tensor_leaves(tree))) == [id(x), id(y)]
    kinds = {"a": (torch.Tensor, int), "b": [type(None), torch.Tensor]}
    assert private.map_leaves(type, tree) == kinds


# Kernels for many tensors


def test_operations_on_lists_equal_those_on_each_tensor():
    def pair():
        return [torch.tensor([3.0, 4.0]), torch.tensor([-2.0])]

    def after(operation, *arguments):
        operation(tensors := pair(), *arguments)
        return torch.cat(tensors).tolist()

    ones = [torch.ones(2), torch.ones(1)]
    assert after(private.copy_all, [each.double() for each in ones]) == [1, 1, 1]
    assert after(private.scale_all, 2.0) == after(private.scale_all, torch.tensor(2)) == [6, 8, -4]
    assert after(private.multiply_all, [2.0, 3.0]) == [6, 8, -6]
    assert after(private.add_all, ones, 0.5) == [3.5, 4.5, -1.5]
    assert after(private.lerp_all, ones, 0.5) == [2, 2.5, -0.5]
    norms = torch.stack(private.norms(pair(), torch.float64))
    assert (norms.tolist(), norms.dtype) == ([5, 2], torch.float64)


def test_chunks_of_rows_are_padded_and_laid_side_by_side():
    out = torch.empty(2, 3)
    private.concatenate_chunks([torch.tensor([1.0, 2, 3]), torch.tensor([4.0, 5])], out)
    assert out.tolist() == [[1, 2, 4], [3, 0, 5]]


@pytest.mark.parametrize(("skip", "expected"), [(0.0, (-0.25, 2.25)), (1.0, (2.0, 1.0))])
def test_the_fused_kernel_of_sgd_follows_its_formula_or_skips(skip, expected):
    w, g, v = ([torch.tensor([value])] for value in (2.0, 3.0, 1.0))
    private.fused_sgd(w, g, v, 0.25, dampening=0.5, decay=0.5, skip=torch.tensor(skip))
    assert (w[0].item(), v[0].item()) == expected
    assert w[0]._version


# Autograd, modules and optimizers


def test_the_innermost_hooks_of_saved_tensors_can_be_read():
    assert private.saved_tensors_hooks() is None
    hooks = torch.autograd.graph.saved_tensors_hooks
    with hooks(repr, repr), hooks(str, id):
        assert private.saved_tensors_hooks() == (str, id)


def test_a_tensors_hooks_are_in_tables_whose_changes_autograd_follows():
    x, calls = torch.ones((), requires_grad=True), []
    assert private.gradient_hooks(x) == private.accumulation_hooks(x) == {}
    before, after = x.register_hook(print), x.register_post_accumulate_grad_hook(print)
    private.gradient_hooks(x)[before.id] = lambda gradient: 3 * gradient
    private.accumulation_hooks(x)[after.id] = lambda tensor: calls.append(tensor.grad.item())
    x.backward()
    assert calls == [3]


def test_a_module_computes_with_what_is_in_its_tables():
    norm = nn.BatchNorm1d(1, eps=0.75).eval()
    parameters, buffers = private.tensor_tables(norm)
    parameters["weight"], buffers["running_var"] = torch.tensor([4.0]), torch.tensor([3.25])
    assert norm(torch.ones(1, 1)).item() == 2


def test_a_copy_with_other_children_leaves_the_module_as_it_is():
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    twin = private.copy_with_children(model, lambda child: nn.Identity())
    assert twin(torch.ones(())) == 1 > model(torch.ones(()))


def test_the_names_that_ddp_is_told_to_ignore_can_be_read():
    model = nn.Linear(1, 1)
    assert private.ignored_by_ddp(model) == set()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert private.ignored_by_ddp(model) == {"bias"}


@pytest.mark.filterwarnings("error")
def test_a_scheduler_takes_a_marked_optimizer_to_have_stepped():
    optimizers = [jobs.sgd(nn.Linear(1, 1)) for _ in range(2)]
    marked, unmarked = map(jobs.halving, optimizers)
    private.mark_stepped(optimizers[0])
    marked.step()
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        unmarked.step()


def test_the_hooks_of_an_optimizer_can_be_listed_and_shared():
    (outer, inner), calls = (jobs.sgd(nn.Linear(1, 1)) for _ in range(2)), []
    private.share_state_dict_hooks(outer, inner)
    names = [f"{load}state_dict_{when}" for load in ("", "load_") for when in ("pre", "post")]
    for name in names:
        getattr(outer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    inner.load_state_dict(inner.state_dict())
    assert calls == names

    inner.register_step_pre_hook(repr)
    inner.register_step_post_hook(str)
    with register_optimizer_step_pre_hook(id), register_optimizer_step_post_hook(len):
        assert {repr, str, id, len} <= set(private.step_hooks(inner))


def test_a_running_profiler_is_noticed():
    assert not private.is_profiling()
    with torch.autograd.profiler.profile():
        assert private.is_profiling()


def test_custom_backward_and_recomputation_can_be_surrounded():
    seen, x = [], torch.ones(2, requires_grad=True)

    def run(function, backward, gradients):
        seen.append(function)
        return 3 * backward(*gradients)

    @contextlib.contextmanager
    def noting():
        seen.append("recomputation")
        yield

    def backward():
        checkpoint(lambda x: Penalty.apply(x).sum(), x, use_reentrant=False).backward()

    with private.intercepting_custom_backward(run), private.surrounding_recomputation(noting):
        backward()
    backward()
    assert seen == [Penalty, "recomputation"]
    torch.testing.assert_close(x.grad, torch.full((2,), 4 * 1.02))


def test_a_node_says_what_its_mean_has_divided_by():
    logits, labels = torch.ones(4, 3, requires_grad=True), torch.tensor([0, 1, 1, 2])

    def items(usual, **options):
        loss = nn.functional.cross_entropy(logits, labels, **options)
        return private.items_of_nll_loss(loss.grad_fn, usual)

    assert [items(None), items(9), items(9, ignore_index=1)] == [4, 9, 2]
    assert items(9, weight=torch.tensor([1.0, 2, 3])) == 8
    assert items(9, reduction="sum") is None
    assert [private.items_of_mean(x.grad_fn) for x in (logits.mean(), logits.sum())] == [12, None]
    assert list(private.shape_of_output(logits.sum(0).grad_fn, 0)) == [3]


def test_a_sampler_finds_its_loader_and_how_far_ahead_that_is():
    class Sampler:
        def __iter__(self):
            found.append(private.loader_iterator_on_stack())
            yield from range(9)

    found = []
    for workers, options, ahead in [(0, {}, 0), (1, {}, 2), (1, {"in_order": False}, None)]:
        loader = DataLoader(range(9), sampler=Sampler(), num_workers=workers, **options)
        next(iterator := iter(loader))
        assert found.pop() is iterator
        assert private.index_source_of(iterator) is loader.batch_sampler
        assert private.batches_in_flight(iterator) == ahead
    assert (next(iter(Sampler())), found) == (0, [None])


def test_a_grad_scaler_asks_its_optimizer_before_it_steps():
    class Noting(torch.optim.SGD):
        def __getattr__(self, name):
            asked.append(name)
            raise AttributeError(name)

    asked, scaler, weight = [], torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True)
    scaler.scale(weight * torch.inf).backward()
    scaler.step(Noting([weight]))
    assert private.ASKED_BY_GRAD_SCALER in asked


# Dynamo


class Graphs(list):
    """A backend that lists the operations of each graph."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __call__(self, graph, inputs):
        self.append([node.target for node in graph.graph.nodes if node.op == "call_method"])
        return graph.forward

    def of(self, function, *arguments):
        torch.compile(function, backend=self)(*arguments or [torch.ones(2)])
        return list(self)


@pytest.fixture
def graphs():
    jobs.reset_compiler()
    yield Graphs()
    torch.compiler.reset()


def test_what_is_never_compiled_breaks_the_graph_and_hides_what_it_calls(graphs):
    def inner(x):
        return x.tanh()

    @private.never_compiled
    def hidden(x):
        return inner(x.cos())

    assert graphs.of(lambda x: hidden(x.sin()).exp()) == [["sin"], ["exp"]]


def test_what_starts_no_graph_is_traced_only_as_a_part_of_its_caller(graphs):
    @private.starts_no_graph
    def helper(x, breaks):
        if breaks:
            torch._dynamo.graph_break()
        return x.cos()

    assert graphs.of(lambda x: helper(x.sin(), False)) == [["sin", "cos"]]
    assert graphs.of(lambda x: helper(x.exp(), True))[1:] == [["exp"]]


@pytest.mark.parametrize("fullgraph", [True, False])
def test_traced_code_learns_whether_it_may_break_the_graph(graphs, fullgraph):
    def function(x):
        return x + private.forbids_graph_breaks()

    assert (
        torch.compile(function, backend="eager", fullgraph=fullgraph)(torch.zeros(())) == fullgraph
    )


def test_a_paused_compiler_resumes_for_the_users_code(graphs):
    def users(x):
        return x.tanh()

    @private.pausing_compiler
    def ours(x):
        return private.resuming_compiler(users, [x.cos()], {}).exp()

    assert graphs.of(lambda x: ours(x.sin())) == [["sin"], ["tanh"]]


def test_a_subclass_can_be_kept_out_of_graphs(graphs):
    class Kept(torch.Tensor):
        pass

    private.keep_out_of_graphs(Kept)
    assert graphs.of(lambda x: x.sin(), torch.ones(2).as_subclass(Kept)) == []


def test_of_two_graphs_that_fit_the_older_one_runs(graphs):
    def backend(graph, inputs):
        graphs.append(number := len(graphs))
        return lambda *inputs: ran.append(number) or graph.forward(*inputs)

    private.prefer_oldest_graph()
    ran, function = [], torch.compile(lambda x: x.sin(), backend=backend)
    for length in (2, 3, 2):  # The second graph takes any length.
        function(torch.ones(length))
    assert ran == [0, 1, 0]


def test_the_first_graph_can_be_made_for_any_size(graphs):
    function = torch.compile(lambda x: x.sin(), backend=graphs)
    private.expect_other_sizes(first := torch.ones(2), 0)
    function(first)
    function(torch.ones(3))
    assert len(graphs) == 1


def test_the_limit_on_graphs_holds_only_during_the_call(graphs):
    limit = torch._dynamo.config.recompile_limit
    compiled = torch.compile(lambda x, text: x * len(text), backend=graphs)
    for length in range(4):
        private.with_recompile_limit(compiled, 2)(torch.ones(1), "a" * length)
    assert (len(graphs), torch._dynamo.config.recompile_limit) == (2, limit)


def test_a_callback_runs_before_each_compilation_until_it_is_removed(graphs):
    def callback(_):
        calls.append(len(graphs))

    calls = []
    for _ in range(2):
        private.call_before_compiling(callback)
    graphs.of(lambda x: x.sin())
    private.call_before_compiling(callback, enabled=False)
    graphs.of(lambda x: x.cos())
    assert calls == [0]


def test_dynamo_splits_a_graph_by_the_buckets_of_the_active_module(graphs):
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))  # Each is above 1 MiB.
    private.set_active_ddp_module(types.SimpleNamespace(bucket_bytes_cap=2**20))
    try:
        assert len(graphs.of(lambda x: model(x), torch.ones(600))) == 3
    finally:
        private.set_active_ddp_module(None)


def test_the_mode_of_fake_tensors_is_noticed():
    assert not private.is_tracing_shapes()
    with torch._subclasses.FakeTensorMode():
        assert private.is_tracing_shapes()


# Process groups and DTensor


@pytest.mark.ranks(2)
def test_a_process_group_is_listed_counts_its_collectives_and_has_its_timeout(cluster):
    group, cpu = dist.new_group(timeout=timedelta(seconds=40)), torch.device("cpu")
    assert group in private.process_groups()
    before = private.collective_counter(group, cpu)()
    dist.all_reduce(torch.ones(1), group=group)
    assert private.collective_counter(group, cpu)() == before + 1
    assert private.collective_counter(group, torch.device("xpu"))() == 0
    group.set_timeout(timedelta(seconds=50))
    assert private.gloo_timeout(group) == timedelta(seconds=50)
    dist.destroy_process_group(group)
    assert group not in private.process_groups()


@pytest.mark.ranks(2)
def test_new_connections_reach_one_store(cluster):
    private.new_store_connection().set(f"rank {cluster.rank}", str(cluster.rank))
    other = 1 - cluster.rank
    assert int(private.new_store_connection().get(f"rank {other}")) == other


def test_aborting_leaves_no_process_group():
    def run():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        private.abort_process_groups()
        return dist.is_initialized()

    assert not elsewhere(run)


def test_the_fake_process_group_repeats_this_ranks_part_and_a_mode_can_skip_it():
    class Skip(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return private.finished_collective(op, args)

    def run():
        private.start_fake_process_group(1, 3)
        try:
            own, gathered, skipped = torch.full((1,), 7.0), torch.zeros(3), torch.zeros(3)
            dist.all_reduce(own)
            compat.all_gather_single(gathered, own)
            with Skip():
                compat.all_gather_single(skipped, own)
                dist.isend(own, 0).wait()
            return dist.get_rank(), gathered.tolist(), skipped.tolist()
        finally:
            dist.destroy_process_group()

    assert elsewhere(run) == (1, [7, 7, 7], [0, 0, 0])


@pytest.mark.ranks(2)
def test_a_dtensors_local_tensor_and_class_can_be_chosen(cluster):
    mesh = DeviceMesh.from_group(cluster.everyone.handle, "cpu")
    rows = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
    assert private.local_tensor(rows).tolist() == [2 * cluster.rank, 2 * cluster.rank + 1]
    private.set_local_tensor(rows, torch.ones(2))
    assert rows.full_tensor().tolist() == [1] * 4
    for kind in (type("Subclass", (DTensor,), {}), lookalike()):
        twin = private.dtensor_maker(kind, rows)(local := torch.zeros(2))
        assert (type(twin), twin.shape, twin.placements) == (kind, (4,), rows.placements)
        with torch.no_grad():
            assert twin.to_local() is local
    made = private.dtensor_maker(DTensor, rows)(torch.zeros(2))
    assert made.full_tensor().tolist() == [0] * 4


def lookalike():
    base = private.dtensor_lookalike()
    return type("Lookalike", (Recording, base), {"__new__": base.__new__})


def test_the_making_of_every_process_group_can_be_surrounded(on_ranks):
    def run(cluster):
        made = []
        private.surround_new_process_groups(lambda: contextlib.nullcontext(made.append(1)))
        dist.new_group()
        assert made == [1]

    on_ranks(2, run, keep=False)


def test_strided_shards_are_taken_from_each_run_of_rows(on_ranks):
    def run(cluster):
        mesh = init_device_mesh("cpu", (2, 2))
        outer, inner = mesh.get_coordinate()
        own, placements = torch.tensor([2.0 * inner + outer]), [private.strided_shard(2), Shard(0)]
        assert DTensor.from_local(own, mesh, placements).full_tensor().tolist() == [0, 1, 2, 3]
        private.forget_meshes()

    on_ranks(4, run)


@pytest.mark.ranks(2)
def test_results_of_operations_forget_an_earlier_equal_mesh(cluster):
    groups = [dist.new_group() for _ in range(2)]
    for group in groups:
        private.forget_meshes()
        rows = DTensor.from_local(torch.ones(1), DeviceMesh.from_group(group, "cpu"), [Shard(0)])
        assert rows.sin().device_mesh.get_group() is group
    private.forget_meshes()
    for group in groups:
        dist.destroy_process_group(group)


# Scripts as they are


def test_a_callback_comes_after_the_outermost_backward_pass():
    def hook(_):
        private.call_after_backward(lambda: seen.append(x.grad is not None))

    seen, x, weight = [], torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    weight.register_post_accumulate_grad_hook(hook)
    checkpoint(lambda y: y * weight, x.exp(), use_reentrant=True).sum().backward()
    assert seen == [True]


def test_autograds_own_addition_is_told_from_a_scripts():
    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is aten.add_.Tensor:
                seen.append(private.is_accumulating_gradient())
            return op(*args, **kwargs or {})

    seen, x = [], torch.ones(2, requires_grad=True)
    x.grad = torch.ones(2)
    with Noting():
        x.sum().backward()
        x.grad += 1
    assert seen == [True, False]


def test_clipping_hands_an_allowed_subclass_all_gradients_at_once():
    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    seen = []
    private.allow_in_foreach(Noting)
    nn.utils.get_total_norm([torch.ones(2).as_subclass(Noting) for _ in range(3)])
    assert seen.count(torch._foreach_norm) == 1
    assert private.leaves(([1, None], {"a": "b"})) == [1, None, "b"]


def test_the_next_miss_of_an_attribute_has_our_message():
    module = nn.Sequential(nn.Tanh())
    private.explain_missing_attribute(module, "module", "Why not.")
    for message in ("Why not", "object has no attribute"):
        with pytest.raises(AttributeError, match=message):
            _ = module.module
    assert len(module) == 1


def test_accelerate_asks_an_optimizer_whether_it_is_prepared():
    accelerator = pytest.importorskip("accelerate.accelerator")
    assert private.ASKED_BY_ACCELERATE in Path(accelerator.__file__).read_text(encoding="utf-8")


def test_forward_hooks_are_set_aside_and_come_back_in_their_order():
    seen, module = [], nn.Identity()
    hooks = [lambda *_, number=number: seen.append(number) for number in range(3)]
    module.register_forward_pre_hook(hooks[0])
    for hook in hooks[1:]:
        module.register_forward_hook(hook)
    with private.without_forward_hooks(module, hooks[:2].__contains__):
        module(0)
    module(0)
    assert seen == [2, 0, 1, 2]


@pytest.mark.ranks(2)
def test_the_flight_recorder_knows_a_collective_that_another_rank_has_not_called(cluster):
    group, found = dist.new_group(timeout=timedelta(seconds=77)), None
    if cluster.is_main:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        found = private.oldest_unfinished_collective("gloo", with_frames=True)
    cluster.barrier()
    if cluster.is_main:
        work.wait()
        assert found["timeout_ms"] == 77_000
        assert found["time_created_ns"] > 0
        assert __file__ in [frame["filename"] for frame in found["frames"]]
    else:
        dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group(group)


# Watching


def test_a_surrounded_call_leaves_copies_alone_and_comes_back_after_compile():
    class Listener:
        def begin(self, args, kwargs):
            seen.append(len(args))
            return lambda: seen.append("end")

    seen, listener, module = [], Listener(), nn.GRU(2, 2)
    call = private.SurroundedCall(module, listener.begin)
    module(x := torch.ones(1, 2))
    torch.save(module, file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x)
    assert (seen, bool(call)) == ([1, "end"], False)
    module.compile(disable=True)
    call.restore()
    module(x, x)
    assert (seen[2:], bool(call)) == ([2, "end"], True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_surrounded_kernels_see_backward_and_know_a_recomputation(reentrant):
    def run(operator, kernel, args, kwargs):
        seen.append(private.is_recomputing())
        return kernel(*args, **kwargs)

    seen, x = [], torch.ones(2, 2, requires_grad=True)
    operators = private.operators_named(lambda name: name in ("aten::mm", "aten::matmul"))
    assert {operator.overloadpacket for operator in operators} == {aten.mm}
    undo = private.surround_kernels(operators, run)
    try:
        checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=reentrant).sum().backward()
    finally:
        undo()
    assert (x @ x).tolist() == [[2, 2], [2, 2]]
    assert seen == [False, True, False, False]


def test_a_custom_functions_backward_is_known():
    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: seen.append(private.is_in_custom_backward()))

    seen = [private.is_in_custom_backward()]
    Noting.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [False, True]
