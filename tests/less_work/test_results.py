"""The three toggles give one process's result, and do less work for it."""

import functools

import pytest
import torch

import metaopt
from tests.axes import jobs as axes
from tests.axes.jobs import STAGES, llama, mixtral
from tests.less_work.jobs import LESS_WORK, Decoder, batches, chat, job, own_loss
from tests.support import jobs
from tests.support.jobs import accumulate, toggle
from tests.support.measure import distinct_tokens, linear_operations, on_accelerator_path

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def check(cluster, job, skips=True):
    model, optimizer = axes.check(cluster, job)
    assert (optimizer.stats()["skipped_positions"] > 0.1) == skips, optimizer.plan
    return model, optimizer


def with_lora(**options):
    config = peft.LoraConfig(r=2, target_modules="all-linear", **options)
    return peft.get_peft_model(llama(), config)


def checkpointing(reentrant):
    model = llama()
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": reentrant})
    return model


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_embd": 12, "n_layer": 2, "n_head": 2, "vocab_size": axes.VOCABULARY}
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).double()


MODELS = {
    "llama": llama,
    "eager attention": functools.partial(llama, attn_implementation="eager"),
    "with a cache": functools.partial(llama, use_cache=True),
    "mixtral": mixtral,
    "gpt2": gpt2,
    "lora": with_lora,
    "its own checkpoints": functools.partial(checkpointing, False),
    "reentrant checkpoints": functools.partial(checkpointing, True),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("model", ["llama", "lora"])
def test_each_stage(cluster, stage, model):
    check(cluster, job(LESS_WORK | STAGES[stage] | jobs.CLIP, MODELS[model]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("model", list(MODELS)[1:])
def test_each_model(cluster, model):
    check(cluster, job(LESS_WORK, MODELS[model]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["fused_loss", "remove_padding", "shared_prefix"])
def test_each_alone(cluster, name):
    axes.check(cluster, job({name: True} | accumulate(2), steps=5))


AXES = {
    "tensor": (2, llama, axes.tensor(llama)),
    "loss parallel": (2, llama, axes.tensor(llama, loss_parallel=True)),
    "sequence": (2, llama, axes.tensor(llama, sequence_parallel=True, loss_parallel=True)),
    "tensor, lora, stage 3": (4, with_lora, axes.tensor(llama) | STAGES["stage3"]),
    "context": (3, llama, axes.context(3)),
    "context and tensor": (4, llama, axes.axes(llama, "context", "tensor")),
    "context and experts": (2, mixtral, axes.axes(mixtral, "context", "expert")),
    "experts": (3, mixtral, axes.expert(mixtral, 3)),
    "pipeline": (2, llama, axes.pipeline(micro_batches=2)),
    "pipeline, recompute": (3, llama, axes.pipeline(3, micro_batches=1) | {"recompute": True}),
    "zero bubble": (2, llama, axes.pipeline(micro_batches=2, schedule_mode="ZeroBubble")),
    "slices at stage 3": (2, llama, STAGES["stage3"] | toggle("recompute", slices=2)),
    "selective, context": (2, llama, axes.context() | toggle("recompute", policy="selective")),
    "slices, tensor": (2, llama, axes.tensor(llama) | toggle("recompute", slices=3)),
}


@pytest.mark.parametrize("name", AXES)
def test_each_axis(on_ranks, name):
    size, model, fields = AXES[name]
    on_ranks(size, check, job=job(LESS_WORK | fields, model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kernel", "skips"), [("sdpa", True), ("eager", False)])
def test_left_padding_that_predicts_a_label(cluster, kernel, skips):
    """With a mask that is added, such a position attends to all the others alike."""
    model = functools.partial(llama, attn_implementation=kernel)
    left = job(
        {"remove_padding": True}, lambda: model().float(), functools.partial(batches, left=True)
    )
    check(cluster, left, skips)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("left", [False, True])
def test_a_model_and_a_loss_of_the_users_own(cluster, left):
    loss = functools.partial(own_loss, left=left)
    own = jobs.Job(LESS_WORK | STAGES["stage3"] | accumulate(2), Decoder, loss=loss, steps=6)
    assert jobs.check(cluster, own)[1].stats()["skipped_positions"] > 0.1


@pytest.mark.ranks(2)
def test_on_an_accelerators_path(cluster):
    with on_accelerator_path():
        check(cluster, job(LESS_WORK | STAGES["stage2"]))


@pytest.mark.ranks(1)
def test_the_linear_layers_do_what_the_tokens_need(cluster):
    model, optimizer = jobs.compose(cluster, job(LESS_WORK))
    for step in range(2):
        with linear_operations() as done:
            optimizer.train_batch(inputs := chat(step, 0, rows=9))
    in_blocks = sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    needed = 6 * in_blocks * distinct_tokens(inputs["input_ids"], inputs["attention_mask"])
    needed += 8 * model.lm_head.weight.numel() * int(inputs["labels"][:, 1:].ne(-100).sum())
    assert 0.95 < done.total / needed < 1.02


@pytest.mark.ranks(1)
def test_dropout_draws_the_masks_that_it_would_have_drawn(cluster):
    def weights(fields):
        own = job(fields, lambda: with_lora(lora_dropout=0.3, init_lora_weights=False))
        model, optimizer = jobs.compose(cluster, own)
        axes.train(own, model, optimizer, range(3))
        return jobs.weights(optimizer), optimizer

    found, optimizer = weights(LESS_WORK)
    jobs.assert_close(found, weights({})[0], 1e-7)
    assert optimizer.stats()["skipped_positions"] > 0.1
    assert ("shared_prefix", "computes each row, since it has dropout") in optimizer.plan.fallbacks


@pytest.mark.ranks(2)
def test_a_resumed_run_goes_on_bit_for_bit(cluster, tmp_path):
    own = job(LESS_WORK | STAGES["stage3"], lambda: llama().float())
    model, optimizer = jobs.compose(cluster, own)
    axes.train(own, model, optimizer, range(2))
    metaopt.save(tmp_path, model, optimizer)
    axes.train(own, model, optimizer, range(2, 4))
    resumed, again = jobs.compose(cluster, own)
    metaopt.load(tmp_path, resumed, again)
    axes.train(own, resumed, again, range(2, 4))
    jobs.assert_close(jobs.weights(again), jobs.weights(optimizer), 0)


@pytest.mark.ranks(1)
def test_a_frozen_reference_skips_what_the_trained_model_may(cluster):
    _, optimizer = jobs.compose(cluster, job(LESS_WORK))
    plain = llama().eval()
    reference = llama().eval()
    reference.load_state_dict(plain.state_dict())
    metaopt.compose(reference, None, metaopt.DistributedStrategy(**LESS_WORK))
    counts = []
    for step in range(2):
        with torch.no_grad(), linear_operations() as done:
            loss = reference(**chat(1, 0)).loss
        jobs.assert_close(loss, plain(**chat(1, 0)).loss.detach(), 1e-6)
        counts.append(done.total)
        optimizer.train_batch(chat(step, 0))
    assert counts[1] < 0.7 * counts[0]


@pytest.mark.ranks(1)
def test_generation_and_evaluation_without_labels_are_as_before(cluster):
    model, optimizer = jobs.compose(cluster, own := job(LESS_WORK))
    axes.train(own, model, optimizer, range(2))
    plain = llama().eval()
    plain.load_state_dict(model.eval().state_dict())
    inputs = chat(0, 0)
    del inputs["labels"]
    with torch.no_grad():
        jobs.assert_close(model(**inputs).logits.clone(), plain(**inputs).logits, 1e-12)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "use_cache": True}
    assert torch.equal(model.generate(**inputs, **options), plain.generate(**inputs, **options))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("more", [{}, {"recompute": True}], ids=["alone", "recompute"])
def test_other_lengths_compile_nothing_after_the_second(cluster, more):
    jobs.reset_compiler()
    own = job(LESS_WORK | toggle("compile", backend="aot_eager") | more, steps=6)
    model, optimizer = jobs.compose(cluster, own)
    axes.train(own, model, optimizer, range(2))
    with torch.compiler.set_stance("default"), torch._dynamo.config.patch(error_on_recompile=True):
        axes.train(own, model, optimizer, range(2, 6))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, own), 2e-6)
    assert optimizer.stats()["skipped_positions"] > 0.1


@pytest.mark.ranks(1)
def test_a_model_that_the_user_compiles_whole(cluster):
    jobs.reset_compiler()
    own = jobs.Job(LESS_WORK | toggle("recompute", share=None), Decoder, loss=own_loss, steps=3)
    for fullgraph in (False, True):
        model, optimizer = jobs.compose(cluster, own)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
        jobs.train(cluster, own, compiled, optimizer, range(own.steps))
        jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, own), 1e-9)
        jobs.reset_compiler()
