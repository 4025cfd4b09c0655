"""What the pool's server imports once, so that the ranks that it forks need not."""

import contextlib
import gc
import importlib

MODULES = [
    "metaopt.checkpoint",
    "metaopt.runtime.compose",
    "pytest",
    "torch._functorch.aot_autograd",
    "torch._inductor.compile_fx",
    "torch.distributed.tensor",
    "torch.testing._comparison",
    "torchao.float8",
    "torchao.quantization.qat",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
    "peft",
    "trl.trainer.dpo_trainer",
    "trl.trainer.sft_trainer",
]

gc.disable()
for name in MODULES:
    with contextlib.suppress(ImportError):  # Its tests will skip.
        importlib.import_module(name)
gc.freeze()  # Or each rank's collector would walk all of this, and so copy every page of it.
gc.enable()
