"""Other Trainer classes under `with_metaopt`, against the same classes in one process.

That process takes each window as one batch. Rows differ in their numbers of tokens.
"""

import functools
import warnings

import pytest
import torch

import metaopt
from metaopt.parameters.placement import is_sharded
from metaopt.plugin import local_of
from tests.integrations import plain
from tests.integrations.plain import assert_close, strategy
from tests.support.measure import saved_in

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

import tokenizers  # noqa: E402

from metaopt.integrations.huggingface import Trainer, with_metaopt  # noqa: E402

WINDOW, ROWS, EVALUATED = 12, 24, 6
WORDS = ["<pad>", "<eos>", *"abcdefgh"]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def texts(seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 7, (ROWS,), generator=generator)
    rows = [torch.randint(2, len(WORDS), (n,), generator=generator) for n in lengths]
    return ["".join(f" {WORDS[token]}" for token in row) for row in rows]


def llama(layers=2, width=8):
    sizes = {"hidden_size": width, "intermediate_size": width * 3 // 2, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = layers
    config = transformers.LlamaConfig(initializer_range=0.3, **sizes, **TOKENS)
    return transformers.LlamaForCausalLM(config)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes, **TOKENS)
    return transformers.T5ForConditionalGeneration(config)


def with_adapter(model, targets=("q_proj", "up_proj")):
    """It starts from the same values however the model was made, and they are not zeros."""
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
    return peft.get_peft_model(model, config)


def sft(load):
    data = {"prompt": texts(0), "completion": texts(1)}
    return trl.SFTTrainer, trl.SFTConfig, data, {"model": load(llama)}, {}


def dpo(load, **parts):
    data = {"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)}
    parts = parts or {"model": load(llama), "ref_model": load(llama)}
    return trl.DPOTrainer, trl.DPOConfig, data, parts, {"beta": 1.0}


def dpo_with_a_moving_reference(load):
    *rest, arguments = dpo(load)
    return *rest, arguments | {"sync_ref_model": True, "ref_model_sync_steps": 1}


def dpo_with_peft(load):
    return dpo(load, model=load(llama), peft_config=peft.LoraConfig(r=2))


def dpo_from_an_adapter(load):
    return dpo(load, model=load(llama, with_adapter))


def dpo_from_an_adapter_of_embeddings(load):
    pytest.importorskip("trl", "1.21", "Earlier ones leave these out of the reference's copy.")
    warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
    return dpo(load, model=load(llama, lambda model: with_adapter(model, ["embed_tokens"])))


def dpo_from_a_blank_adapter(load):
    """Until `weights=` is loaded, the adapter has real values that say it was never trained."""
    model = load(llama, with_adapter)
    if next(model.parameters()).is_meta:
        model = with_adapter(llama())
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.zero_()
    return dpo(load, model=model)


def seq2seq(load):
    words = tokenizer()
    data = {"input_ids": words(texts(0)).input_ids}
    data["labels"] = words([f"{text} <eos>" for text in texts(0)]).input_ids
    parts = {"model": load(t5), "data_collator": transformers.DataCollatorForSeq2Seq(words)}
    arguments = {"predict_with_generate": True, "generation_max_length": 8, "learning_rate": 0.1}
    return (
        transformers.Seq2SeqTrainer,
        transformers.Seq2SeqTrainingArguments,
        data,
        parts,
        arguments,
    )


def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(initializer_range=0.3, **sizes, **heads, **TOKENS)
    return transformers.MixtralForCausalLM(config)


def sparse(load):
    words = tokenizer()
    data = {"input_ids": words([f"{text} <eos>" for text in texts(0)]).input_ids}
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    parts = {"model": load(mixtral), "data_collator": collator}
    by_rows = {"average_tokens_across_devices": False}  # As one process evaluates, row by row.
    return transformers.Trainer, transformers.TrainingArguments, data, parts, by_rows


def trainer_of(job, folder, ranks=1, stage=None, on_meta=False, axes=()):
    """With no `stage`, the stock class. Models on the meta device get weights from a folder."""
    ours = {} if stage is None else {"strategy": strategy(stage, **dict.fromkeys(axes, True))}

    def load(make, wrap=None):
        torch.manual_seed(0)
        model = make()
        if on_meta:
            ours["weights"] = folder / "start"
            metaopt.save_pretrained(model, ours["weights"])
            if wrap:
                model.name_or_path = str(ours["weights"])
                ours["weights"] = folder / "adapter"
                metaopt.save_pretrained(wrap(model), ours["weights"])
            with torch.device("meta"):
                model = make()
        return wrap(model) if wrap else model

    cls, config, data, parts, arguments = job(load)
    arguments = {
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": WINDOW // (2 * ranks) if ours else WINDOW,
        "gradient_accumulation_steps": 2 if ours else 1,
        "per_device_eval_batch_size": 1,
        "learning_rate": plain.RATE,
        "adam_epsilon": plain.EPSILON,
        "num_train_epochs": 2,
        "logging_steps": 1,
        "save_steps": 3,
        "disable_tqdm": True,
        "report_to": "none",
        **arguments,
    }
    warnings.filterwarnings("ignore", "mtime may not be reliable")  # Saves come within a second.
    data = datasets.Dataset.from_dict(data)
    trainer = (with_metaopt(cls) if ours else cls)(
        args=config(str(folder / "run"), **arguments),
        train_dataset=data,
        eval_dataset=data.select(range(EVALUATED)),
        processing_class=tokenizer(),
        **parts,
        **ours,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def evaluation(trainer):
    if not isinstance(trainer, transformers.Seq2SeqTrainer):
        return {"loss": trainer.evaluate()["eval_loss"]}
    output = trainer.predict(trainer.eval_dataset)
    return {"loss": output.metrics["test_loss"], "generated": output.predictions}


def run(trainer, checkpoint=None):
    trainer.train(checkpoint)
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {"logs": [(log["loss"], log["grad_norm"]) for log in logs], **evaluation(trainer)}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def results(job):
        trainer = trainer_of(job, tmp_path_factory.mktemp("stock"))
        return evaluation(trainer), run(trainer)

    return results


@pytest.mark.parametrize(
    ("job", "size", "stage", "on_meta"),
    [
        (sft, 2, 0, True),
        (sft, 3, 1, False),
        (sft, 2, 2, False),
        (sft, 3, 3, True),
        (dpo, 2, 0, False),
        (dpo, 2, 1, True),
        (dpo_from_an_adapter, 3, 2, False),
        (dpo, 3, 3, True),
        (dpo_with_a_moving_reference, 2, 3, False),
        (dpo_with_peft, 2, 3, False),
        (dpo_from_an_adapter, 2, 3, True),
        (dpo_from_an_adapter_of_embeddings, 2, 3, True),
        (dpo_from_a_blank_adapter, 2, 1, True),
        (seq2seq, 2, 0, False),
        (seq2seq, 2, 1, False),
        (seq2seq, 2, 2, True),
        (seq2seq, 3, 3, False),
    ],
)
def test_it_follows_the_stock_class_through_a_resume(
    on_ranks, stock, tmp_path, job, size, stage, on_meta
):
    on_ranks(size, follow, job=job, folder=tmp_path, options=(stage, on_meta), stock=stock(job))


head_is_no_dtensor = pytest.mark.xfail(
    torch.__version__ < "2.12", reason="TRL reads a sharded head whole only if it is a DTensor"
)


@pytest.mark.parametrize(
    ("job", "stage", "axes"),
    [
        (sft, 1, ["pipeline"]),
        (sft, 3, ["context_parallel"]),
        (dpo, 0, ["context_parallel"]),
        (dpo, 2, ["tensor_parallel"]),
        pytest.param(dpo, 3, ["tensor_parallel"], marks=head_is_no_dtensor),
        (seq2seq, 3, ["pipeline"]),
        (sparse, 3, ["expert_parallel"]),
        (sparse, 0, ["pipeline", "tensor_parallel"]),
        (sparse, 2, ["context_parallel", "expert_parallel"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else None,
)
def test_it_follows_the_stock_class_under_each_axis(on_ranks, stock, tmp_path, job, stage, axes):
    size = 2 if axes == ["expert_parallel"] else 4  # Four would not divide a window's rows.
    on_ranks(size, follow, job=job, folder=tmp_path, options=(stage, True, axes), stock=stock(job))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_under_the_context_axis_sft_keeps_half_of_the_activations(cluster, tmp_path, checkpoints):
    def long_texts(load):
        cls, config, data, _, _ = sft(load)
        data["completion"] = [" a b c d" * 10] * ROWS
        arguments = {"max_steps": 1, "save_strategy": "no", "gradient_checkpointing": checkpoints}
        return cls, config, data, {"model": load(lambda: llama(layers=8, width=64))}, arguments

    def saved_bytes(axes):
        """A checkpoint keeps only the input of its block."""
        trainer, inputs = trainer_of(long_texts, tmp_path, 2 - len(axes), 0, axes=axes), []
        for block in (blocks := trainer.model.model.layers):
            block.register_forward_pre_hook(lambda _, args: inputs.append(local_of(args[0]).nbytes))
        with saved_in(blocks, trainer.model) as sizes:
            trainer.train()
        return cluster.everyone.gather_objects(sum(inputs if checkpoints else sizes.values()))

    halved, whole = saved_bytes(["context_parallel"]), saved_bytes([])
    assert 0 < max(halved) <= 0.6 * sum(whole)


@pytest.mark.ranks(2)
def test_a_pipeline_refuses_a_loss_on_pairs_of_rows(cluster, tmp_path):
    with pytest.raises(metaopt.StrategyError, match=r"DPOTrainer\.compute_loss"):
        trainer_of(dpo, tmp_path, 1, 0, axes=["pipeline"])


def follow(cluster, job, folder, options, stock):
    before, after = stock
    assert len(after["logs"]) == 4
    assert abs(before["loss"] - after["loss"]) > 1e-3
    stage, on_meta, axes = (*options, ())[:3]
    readers = cluster.world_size // 2 ** len(set(axes) - {"expert_parallel"})
    first, second = (trainer_of(job, folder, readers, *options) for _ in range(2))
    if on_meta:  # This has to load the weights, before `train` would.
        assert_close(evaluation(first), before)
    second.args.save_strategy = "no"
    assert_close(run(first), after)
    if job is not dpo_with_a_moving_reference:  # TRL's checkpoints leave that reference out.
        assert_close(run(second, str(folder / "run/checkpoint-3")), after)
    if job is dpo_with_peft:
        other = trainer_of(job, folder, cluster.world_size, *options)
        other.model.get_output_embeddings().weight.data += 1
        with pytest.raises(metaopt.CheckpointError, match=r"lm_head\.weight"):
            other.train(str(folder / "run/checkpoint-3"))
    if (reference := getattr(first, "ref_model", None)) is not None:
        assert all(is_sharded(p) == (stage == 3) for p in reference.parameters())


@pytest.mark.ranks(2)
def test_models_that_would_be_used_without_values_are_refused(cluster, tmp_path):
    def blank_reference(load):
        return dpo(load, model=load(llama), ref_model=llama().to("meta"))

    def precomputed(load):
        *rest, arguments = dpo(load, model=load(llama))
        return *rest, arguments | {"precompute_ref_log_probs": True}

    with pytest.raises(metaopt.StrategyError, match="reference model is on the meta device"):
        trainer_of(blank_reference, tmp_path, 2, 3)
    with pytest.raises(metaopt.StrategyError, match="precompute_ref_log_probs"):
        trainer_of(precomputed, tmp_path, 2, 3, on_meta=True)


def test_it_takes_only_trainer_classes_and_wraps_each_once():
    ours = with_metaopt(trl.SFTTrainer)
    assert with_metaopt(ours) is with_metaopt(trl.SFTTrainer) is ours
    assert with_metaopt(transformers.Trainer) is Trainer
    with pytest.raises(metaopt.StrategyError, match=r"subclass of transformers\.Trainer"):
        with_metaopt(trl.SFTConfig)
