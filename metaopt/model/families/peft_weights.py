"""What PEFT knows of how an adapter is saved and loaded. Importing this does not import PEFT."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]


def has_loaded_adapter(model: Any) -> bool:
    """Whether transformers itself has put an adapter in the model, with no `PeftModel` around."""
    return getattr(model, "_hf_peft_config_loaded", False)


def saved_tensors(model: Any, adapter: str, state: Tensors, **settings: Any) -> Tensors:
    """Those of a state dict that PEFT would save for the adapter, under the keys of its file."""
    import peft

    return peft.get_peft_model_state_dict(model, state, adapter, **settings)  # type: ignore[no-any-return]


def read_config(folder: Path) -> Any:
    import peft

    return peft.PeftConfig.from_pretrained(str(folder))


def twin_with_adapter(model: Any, config: Any) -> Any:
    """A new model like this one, on the meta device, inside a `PeftModel`."""
    import peft

    config.base_model_name_or_path = None  # Or PEFT warns that the twin has another.
    with torch.device("meta"):
        return peft.get_peft_model(type(model)(copy.deepcopy(model.config)), config)
