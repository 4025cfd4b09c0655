"""TRL's trainers that learn from the model's own completions: GRPO, RLOO and distillation."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import transformers

from metaopt.errors import StrategyError
from metaopt.integrations.huggingface import vllm
from metaopt.integrations.huggingface.mixin import Mixin
from metaopt.integrations.huggingface.prefill import reading_each_prompt_once
from metaopt.integrations.huggingface.shared_batches import SharedBatches
from metaopt.runtime.generating import generating
from metaopt.runtime.replaced import replaced


class Online(Mixin):
    """TRL takes each rank for a reader of prompts of its own, and its weights for whole."""

    known_by = ("_generate", "_generate_and_score_completions")
    _is_generating = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_vllm:
            vllm.hand_over_whole_weights(self.vllm_generation)
        if self._shared is None:
            return
        transformers.set_seed(self.args.seed + self._shared.view.process_index)
        rows = self._rows_in_generation(self.args)
        self._logs: dict[str, Any] = {name: _log_of(rows, log) for name, log in self._logs.items()}
        if self.use_vllm:
            vllm.ask_once_for_each_batch(self.vllm_generation, self._shared)

    # Setting up

    def _adjusted(self, args: Any) -> Any:
        """TRL's config has sized a generation by all ranks, and by its own accumulation."""
        adjusted = copy.copy(super()._adjusted(args))
        if hasattr(args, "steps_per_generation"):
            if args.steps_per_generation == args.gradient_accumulation_steps:
                adjusted.steps_per_generation = adjusted.gradient_accumulation_steps
            adjusted.generation_batch_size = self._rows_in_generation(adjusted)
        return adjusted

    def _rows_in_generation(self, args: Any) -> int:
        steps = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
        return int(args.per_device_train_batch_size * len(self._grid.readers) * steps)

    def _refuse_layout(self) -> None:
        name, args = type(self).__name__, self.args
        if self._grid.size("pipeline") > 1:
            raise StrategyError(
                f"{name} can't run under pipeline. It scores completions and gathers metrics on "
                "every rank in the middle of its loss, but only a pipeline's last stage gets the "
                "model's outputs. Use sharding, tensor_parallel or context_parallel."
            )
        if getattr(args, "use_transformers_continuous_batching", False):
            raise StrategyError(
                "use_transformers_continuous_batching casts the weights that are being trained, "
                "and runs the model in a thread of its own. Turn it off, or use vLLM."
            )
        if hasattr(args, "num_generations"):
            self._require_groups("generation", args.generation_batch_size, args.num_generations)
            if args.eval_strategy != "no":
                self._require_groups_in_evaluation()

    def _require_groups_in_evaluation(self) -> None:
        args = self.args
        rows = args.per_device_eval_batch_size * len(self._grid.readers)
        self._require_groups("evaluation", rows, args.num_generations_eval or args.num_generations)

    def _require_groups(self, kind: str, rows: int, generations: int) -> None:
        if rows % generations:
            raise StrategyError(
                f"A batch for {kind} has {rows} rows on {len(self._grid.readers)} data ranks, "
                f"which is no multiple of the {generations} generations for a prompt. Ranks that "
                "split one model count as one. Change the batch size, or num_generations."
            )

    @functools.cached_property
    def _shared(self) -> SharedBatches | None:
        """Collective the first time."""
        is_shared = self.get_tp_size() > 1
        return SharedBatches(self.accelerator, self._cluster, self._grid) if is_shared else None

    def _by_batches(self) -> contextlib.AbstractContextManager[None]:
        return self._shared.counted_once(self) if self._shared else contextlib.nullcontext()

    # Where TRL counts ranks

    def get_train_dataloader(self) -> Any:
        with self._by_batches():
            return super().get_train_dataloader()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._by_batches():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self.args, "num_generations"):
            self._require_groups_in_evaluation()
        with self._by_batches():
            return super().prediction_step(*args, **kwargs)

    # Generating

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        """Collective. Ranks may take different numbers of turns inside, so it holds no gather."""
        if self.use_vllm or self._is_generating:
            yield
            return
        shares = self._composed is not None and "shared_prefix" in self._composed.plan.applied
        with (
            replaced(self, _is_generating=True),
            generating(self.model),
            reading_each_prompt_once(self.model) if shares else contextlib.nullcontext(),
        ):
            yield

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        with self._generating():
            return super()._generate_single_turn(*args, **kwargs)

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._generating():
            return super()._tool_call_loop(*args, **kwargs)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        """Collective. A `rollout_func` may answer each of the ranks that read a batch otherwise."""
        own = getattr(self, "rollout_func", None)
        with replaced(self, rollout_func=own and self._generating()(own)):
            rollout = super()._generate(*args, **kwargs)
        return self._shared.of_first(rollout) if self._shared else rollout

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
        """Collective. TRL shuffles the rows next, whatever the rewards have drawn."""
        scored = super()._generate_and_score_completions(*args, **kwargs)
        if self._shared:
            self._shared.draw_alike()
        return scored


def _log_of(rows: int, like: Any) -> Any:
    """TRL logs the latest generation in a queue of its size, or in a dict of such queues."""
    queue = functools.partial(collections.deque[Any], maxlen=rows)
    return collections.defaultdict(queue) if isinstance(like, dict) else queue()
