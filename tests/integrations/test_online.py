"""TRL's trainers that generate, against the stock classes in one process."""

import functools
import random
import warnings

import pytest
import torch

import metaopt
from metaopt.parameters.placement import is_sharded
from tests.integrations import online, plain
from tests.integrations import test_with_metaopt as offline
from tests.integrations.online import layout, loaded, run, trainer_of
from tests.integrations.plain import assert_close

KINDS = ["GRPO", "RLOO", "Distillation"]
TENSOR, CONTEXT, EXPERT = "tensor_parallel", "context_parallel", "expert_parallel"


def lora():
    return {"peft_config": offline.peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])}


def judge():
    torch.manual_seed(2)
    model = offline.transformers.LlamaForSequenceClassification(offline.llama().config)
    letters, tokenizers = offline.tokenizer(), offline.tokenizers
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[a-h]"), "removed", invert=True)
    letters.backend_tokenizer.pre_tokenizer = split  # No space follows a prompt.
    return {"reward_funcs": model, "reward_processing_classes": letters}


VARIANTS = {
    "plain": dict,
    "lora": lambda: {"parts": lora()},
    # Runs of one letter all get one reward, and scaling would blow up their rounding errors.
    "judged": lambda: {"parts": judge(), "scale_rewards": "none"},
    "reused": lambda: {"num_iterations": 2, "scale_rewards": "batch", "loss_type": "grpo"},
}


def named(value):
    return "-".join(map(str, value)) if isinstance(value, tuple) else None


def unchanged(cls):
    return cls


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def saved(is_sparse):
        make = offline.mixtral if is_sparse else online.tied_llama
        return online.saved_models(tmp_path_factory.mktemp("models"), make)

    return lambda axes=(): saved(EXPERT in axes)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def results(kind, models, variant):
        trainer = trainer_of(kind, models, tmp_path_factory.mktemp("stock"), **VARIANTS[variant]())
        return run(trainer) | {"evaluation": trainer.evaluate()["eval_loss"]}

    return results


def follow(cluster, kind, models, folder, axes, variant, on_meta, expected):
    start = loaded(models / "start").state_dict()
    if variant != "lora":
        assert max((expected["weights"][k] - start[k]).abs().max() for k in start) > 1e-2

    def check(checkpoint, **arguments):
        options = VARIANTS[variant]() | arguments
        trainer = trainer_of(kind, models, folder, layout(*axes), on_meta, **options)
        found = run(trainer, checkpoint) | {"evaluation": trainer.evaluate()["eval_loss"]}
        assert_close(found, expected)
        return trainer

    trainer = check(None)
    check(str(folder / "checkpoint-2"), save_strategy="no")
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    for other in filter(None, others):
        assert any(map(is_sharded, other.parameters())) == (axes[0] == 3)


LAYOUTS = [
    (2, (0,), False),
    (3, (1,), True),
    (2, (2,), False),
    (3, (3,), True),
    (4, (3, TENSOR), True),
    (2, (1, CONTEXT), False),
    (2, (3, EXPERT), True),
]


@pytest.mark.parametrize(
    ("kind", "variant", "size", "axes", "on_meta"),
    [
        *((kind, "plain", *each) for kind in KINDS for each in LAYOUTS),
        ("GRPO", "reused", 4, (2, CONTEXT), False),
        ("GRPO", "lora", 2, (0, TENSOR), False),
        ("GRPO", "judged", 4, (3, TENSOR), False),
        ("RLOO", "lora", 2, (3,), False),
        ("Distillation", "lora", 2, (3, CONTEXT), False),
    ],
    ids=named,
)
def test_it_follows_the_stock_class_through_a_resume(
    on_ranks, stock, models, tmp_path, kind, variant, size, axes, on_meta
):
    case = {"kind": kind, "models": models(axes), "variant": variant}
    on_ranks(
        size, follow, **case, folder=tmp_path, axes=axes, on_meta=on_meta, expected=stock(**case)
    )


def sample(cluster, kind, models, folder, axes):
    seen = []

    def recording(cls):
        class Recording(cls):
            def _generate_single_turn(self, prompts, *rest):
                result = super()._generate_single_turn(prompts, *rest)
                seen.append((prompts, result[0] if kind == "GRPO" else result))
                return result

        return Recording

    def noisy(completion_ids, **_):
        """The ranks that read a batch after the first draw numbers, and find other rewards."""
        is_first = cluster.rank in trainer.optimizer.topology.grid.readers
        return online.reward(completion_ids) if is_first else torch.rand(len(completion_ids))

    parts = {} if kind == "Distillation" else {"reward_funcs": noisy}
    options = {"change": recording, "parts": parts, "max_steps": 2, "save_strategy": "no"}
    trainer = trainer_of(kind, models, folder, layout(*axes), **options)
    found, topology = run(trainer), trainer.optimizer.topology
    plain.assert_same_on_all_ranks(cluster, found["weights"])
    assert len(seen) == 2
    assert all(log["grad_norm"] > 0 for log in found["logs"])
    everyones = cluster.everyone.gather_objects((topology.data_rank, seen))
    assert all((theirs == seen) == (rank == topology.data_rank) for rank, theirs in everyones)
    if cluster.is_main:
        by_data_rank = zip(*dict(sorted(everyones)).values(), strict=True)
        sampled = [[row for _, rows in step for row in rows] for step in by_data_rank]
        torch.save((found, sampled), folder / "sampled.pt")


@pytest.mark.parametrize(
    ("kind", "size", "axes"),
    [
        ("GRPO", 4, (3, TENSOR)),
        ("GRPO", 3, (3,)),
        ("RLOO", 4, (0, CONTEXT)),
        ("Distillation", 2, (0, TENSOR)),
        ("RLOO", 2, (3, EXPERT)),
    ],
    ids=named,
)
def test_only_ranks_that_read_one_batch_sample_alike(on_ranks, models, tmp_path, kind, size, axes):
    """One process that is given their completions then makes the same updates."""
    on_ranks(size, sample, kind=kind, models=models(axes), folder=tmp_path, axes=axes)
    found, sampled = torch.load(tmp_path / "sampled.pt")
    assert all(len(set(map(tuple, rows))) > online.WINDOW // 2 for rows in sampled)

    def replaying(cls):
        class Replaying(cls):
            def _generate_single_turn(self, *_):
                return (sampled.pop(0), None, None) if kind == "GRPO" else sampled.pop(0)

        return Replaying

    assert_close(
        found, run(trainer_of(kind, models(axes), tmp_path, change=replaying, max_steps=2))
    )


def train_with(cluster, kind, models, folder, axes, expected, options):
    found = run(trainer_of(kind, models, folder, layout(*axes), save_strategy="no", **options()))
    assert_close(found, expected)


def test_greedy_completions_at_stage_3_are_those_of_one_process(on_ranks, models, tmp_path):
    def options():
        return {"change": unchanged, "generation_kwargs": {"do_sample": False}}

    expected = run(trainer_of("Distillation", models(), tmp_path, **options()))
    case = {"kind": "Distillation", "models": models(), "folder": tmp_path, "axes": (3,)}
    on_ranks(2, train_with, **case, expected=expected, options=options)


@pytest.mark.ranks(2)
def test_a_rollout_at_stage_3_sends_no_more_for_more_tokens(cluster, models_folder, tmp_path):
    def collectives(tokens):
        options = {"max_completion_length": tokens, "generation_kwargs": {"min_new_tokens": tokens}}
        trainer = trainer_of(
            "GRPO", models_folder, tmp_path, layout(3), change=unchanged, max_steps=1, **options
        )
        trainer.train()
        with torch.profiler.profile(acc_events=True) as profile:
            trainer._generate(["a b", "c"])
        return sum(event.name.startswith("c10d::") for event in profile.events())

    assert 0 < collectives(8) == collectives(2)


@pytest.fixture
def models_folder(models):
    return models()


def share_prompts(cluster, models, folder, axes, parts):
    def rollouts(shares):
        sampled, rows = [], []

        def note(completion_ids, **_):
            sampled.append(completion_ids)
            return online.reward(completion_ids)

        own = parts() | {"reward_funcs": note}
        strategy = layout(*axes, shared_prefix=shares)
        trainer = trainer_of("GRPO", models, folder, strategy, False, unchanged, own, max_steps=2)
        embeddings = trainer.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
        return run(trainer), sampled, rows[0]

    (found, sampled, rows), (expected, each_by_itself, all_rows) = map(rollouts, (True, False))
    assert sampled == each_by_itself
    assert_close(found, expected)
    assert rows == -(-all_rows // online.GROUP)


@pytest.mark.parametrize(
    ("size", "axes", "parts"),
    [(3, (3,), dict), (2, (0, TENSOR), dict), (2, (0, CONTEXT), dict), (2, (1,), lora)],
    ids=named,
)
def test_shared_prefix_reads_each_prompt_once_and_samples_the_same(
    on_ranks, models, tmp_path, size, axes, parts
):
    on_ranks(size, share_prompts, models=models(), folder=tmp_path, axes=axes, parts=parts)


def roll_out(cluster, models, folder, axes):
    def rollout(prompts, trainer):
        """Each data rank takes another number of turns, and each rank makes up other answers."""
        ids = trainer.processing_class(prompts).input_ids
        for _ in range(trainer.optimizer.topology.data_rank):
            trainer.model.generate(torch.tensor(ids[:1]), max_new_tokens=2)
        answers = [online.answer(row, (at + cluster.rank) % 3) for at, row in enumerate(ids)]
        return {"prompt_ids": ids, "completion_ids": answers, "logprobs": None}

    warnings.filterwarnings("ignore", "You are using `rollout_func`")
    strategy, parts = layout(*axes, memory_gb=1e-6), {"rollout_func": rollout}
    found = run(trainer_of("GRPO", models, folder, strategy, parts=parts, max_steps=2))
    assert all(log["grad_norm"] > 0 for log in found["logs"])
    plain.assert_same_on_all_ranks(cluster, found["weights"])


def test_a_rollout_func_may_differ_between_the_ranks(on_ranks, models, tmp_path):
    on_ranks(4, roll_out, models=models(), folder=tmp_path, axes=(3, TENSOR))


def take_turns(cluster, models, folder, axes):
    turns = []

    def with_tools(cls):
        class Calling(cls):
            def _tool_call_loop(self, prompts, ids, answers, texts, logprobs, mask, images):
                """The rows of each rank call tools for another number of turns."""
                for _ in range(2 * cluster.rank):
                    turns.append(self._generate_single_turn(ids[:1], None, 1)[0])
                kept = [[1] * len(row) for row in answers]
                return kept, texts, answers, logprobs, mask, 0, 0, [[] for _ in answers]

        return Calling

    strategy = layout(*axes, memory_gb=1e-6)
    trainer = trainer_of("GRPO", models, folder, strategy, change=with_tools, max_steps=2)
    trainer.tools = [random.random]
    plain.assert_same_on_all_ranks(cluster, run(trainer)["weights"])
    assert len(turns) == 4 * cluster.rank


@pytest.mark.parametrize("axes", [(3,), (0, EXPERT)], ids=named)
def test_ranks_may_call_tools_for_different_numbers_of_turns(on_ranks, models, tmp_path, axes):
    on_ranks(2, take_turns, models=models(axes), folder=tmp_path, axes=axes)


def test_a_rank_may_have_no_rows_for_one_of_several_teachers(on_ranks, models, tmp_path):
    folder = models()

    def options(on_meta=True):
        names = {"own": folder / "start", "other": folder / "teacher"}
        data = {"prompt": offline.texts(0), "teacher_id": ["own", *["other"] * 11] * 2}
        parts = {"teacher_model": {key: loaded(name, on_meta) for key, name in names.items()}}
        parts["train_dataset"] = offline.datasets.Dataset.from_dict(data)
        return {"parts": parts | ({"weights": {"teacher_model": names}} if on_meta else {})}

    expected = run(trainer_of("Distillation", folder, tmp_path, **options(on_meta=False)))
    case = {"kind": "Distillation", "models": folder, "folder": tmp_path, "axes": (3,)}
    on_ranks(2, train_with, **case, expected=expected, options=options)


def train_in_half(cluster, kind, models, folder, mode, expected):
    strategy = layout(3, auto=True, amp=True, amp_configs={"mode": mode, "dtype": "bfloat16"})
    trainer, dtypes = trainer_of(kind, models, folder, strategy, max_steps=1), set()
    layer = trainer.model.model.layers[0].mlp.down_proj
    layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    assert run(trainer)["logs"][0]["grad_norm"] == pytest.approx(expected, rel=0.05)
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize("mode", ["autocast", "master"])
@pytest.mark.parametrize("kind", ["GRPO", "Distillation"])
def test_the_strategys_precision_applies(on_ranks, stock, models, tmp_path, kind, mode):
    expected = stock(kind, models(), "plain")["logs"][0]["grad_norm"]
    case = {"kind": kind, "models": models(), "mode": mode}
    on_ranks(2, train_in_half, **case, folder=tmp_path, expected=expected)


def accumulate_by_strategy(cluster, models, folder, expected):
    strategy = layout(gradient_accumulation=True, gradient_accumulation_configs={"k_steps": 3})
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    assert_close(run(trainer_of("GRPO", models, folder, strategy, **sizes)), expected)


def test_a_generation_fills_the_strategys_window(on_ranks, stock, models, tmp_path):
    expected = stock("GRPO", models(), "plain").copy()
    del expected["evaluation"]
    on_ranks(2, accumulate_by_strategy, models=models(), folder=tmp_path, expected=expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_is_refused_with_the_reason(cluster, models_folder, tmp_path, kind):
    with pytest.raises(
        metaopt.StrategyError, match=f"{kind}Trainer can't run under pipe.*last stage"
    ):
        trainer_of(kind, models_folder, tmp_path, layout(0, "pipeline"), change=unchanged)


@pytest.mark.ranks(2)
def test_settings_that_cannot_work_are_refused(cluster, models_folder, tmp_path):
    build = functools.partial(trainer_of, "GRPO", models_folder, tmp_path, layout(0, TENSOR))
    with pytest.raises(metaopt.StrategyError, match="generation has 6 rows on 1 data ranks"):
        build(per_device_train_batch_size=3)
    with pytest.raises(metaopt.StrategyError, match="evaluation has 2 rows on 1 data ranks"):
        build(per_device_eval_batch_size=2).evaluate()
    with pytest.raises(metaopt.StrategyError, match="use_transformers_continuous_batching"):
        build(use_transformers_continuous_batching=True)


@pytest.mark.ranks(2)
def test_another_class_that_generates_is_refused_where_ranks_share_a_batch(cluster, tmp_path):
    class Sampling(offline.transformers.Trainer):
        def generate_on_policy_outputs(self):
            raise AssertionError

    args = offline.transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    with pytest.raises(metaopt.StrategyError, match="Sampling gives every rank prompts"):
        online.with_metaopt(Sampling)(offline.llama(), args, strategy=layout(0, TENSOR))


# weights=


@pytest.mark.ranks(2)
def test_a_reference_may_have_a_name_of_its_own(cluster, models_folder, tmp_path):
    start, other = models_folder / "start", models_folder / "teacher"
    for weights, reference in [
        (start, start),
        ({"model": start}, start),
        ({"model": start, "ref_model": str(other)}, other),
    ]:
        parts = {"weights": weights}
        trainer = trainer_of("GRPO", models_folder, tmp_path, layout(3), True, parts=parts)
        trainer.save_model(tmp_path / "saved")
        plain.assert_equal(loaded(tmp_path / "saved").state_dict(), loaded(start).state_dict())
        plain.assert_equal(
            metaopt.full_state_dict(trainer.ref_model), loaded(reference).state_dict()
        )


@pytest.mark.ranks(2)
def test_names_that_fit_no_model_and_models_without_a_name_are_refused(
    cluster, models_folder, tmp_path
):
    def refused(kind, match, beta=0.1, **parts):
        with pytest.raises(metaopt.StrategyError, match=match):
            trainer_of(kind, models_folder, tmp_path, layout(3), True, parts=parts, beta=beta)

    start = models_folder / "start"
    with torch.device("meta"):
        blank = judge()
    on_meta = "teacher or a reward model is on the meta device"
    refused("Distillation", on_meta, weights=start)
    refused("GRPO", on_meta, **blank)
    refused("GRPO", "the key 'reference'", weights={"model": start, "reference": start})
    refused("GRPO", "for 'model', but got 3", weights=3)
    refused("GRPO", "name for 'ref_model', but", 0.0, weights={"model": start, "ref_model": start})
    refused("GRPO", "that argument must be a model", weights={"teacher_model": start})
    refused("Distillation", "for 'teacher_model'", weights={"teacher_model": {"large": start}})
