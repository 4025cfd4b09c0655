"""Fine-tunes a tiny language model, in the manner of transformers' scripts without a Trainer.

Arguments: a folder, and the number of updates to resume at.
"""

import json
import math
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader

folder, updates = Path(sys.argv[1]), int(sys.argv[2])
config = DataLoaderConfiguration(use_seedable_sampler=True)
accelerator = Accelerator(gradient_accumulation_steps=2, dataloader_config=config)
set_seed(0)

rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (37, 6))]
batch_size = 6 // accelerator.num_processes
train_loader = DataLoader(rows[:30], batch_size, shuffle=True)
eval_loader = DataLoader(rows[30:], batch_size)

sizes = {"vocab_size": 20, "hidden_size": 12, "intermediate_size": 18, "num_hidden_layers": 2}
heads = {"num_attention_heads": 6, "tie_word_embeddings": True, "initializer_range": 0.2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, use_cache=False))
groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=0.02, eps=1e-3)
scheduler = transformers.get_scheduler(
    "linear", optimizer, 1 * accelerator.num_processes, 7 * accelerator.num_processes
)
model, optimizer, train_loader, eval_loader, scheduler = accelerator.prepare(
    model, optimizer, train_loader, eval_loader, scheduler
)

updates_per_epoch = math.ceil(len(train_loader) / accelerator.gradient_accumulation_steps)
first_epoch, done = divmod(updates, updates_per_epoch)
if updates:
    accelerator.load_state(folder / f"step-{updates}")

for epoch in range(first_epoch, 2):
    model.train()
    loader = train_loader
    if epoch == first_epoch and done:
        loader = accelerator.skip_first_batches(
            loader, done * accelerator.gradient_accumulation_steps
        )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            updates += 1
            accelerator.save_state(folder / f"step-{updates}")

    model.eval()
    predictions = []
    for batch in eval_loader:
        with torch.no_grad():
            logits = model(**batch).logits
        predictions += accelerator.gather_for_metrics(logits[:, -1].argmax(-1)).tolist()

accelerator.wait_for_everyone()
accelerator.unwrap_model(model).save_pretrained(
    folder / "result", is_main_process=accelerator.is_main_process, save_function=accelerator.save
)
if accelerator.is_main_process:
    (folder / "result" / "predictions.json").write_text(json.dumps(predictions))
accelerator.end_training()
