"""DeepSpeed's ZeRO as the engine: it partitions, reduces and gathers, and the stack updates.

ZeRO hands an optimizer one flat tensor, on which LARS or a skipped parameter would be silently
wrong. So DeepSpeed gets a relay in the optimizer's place, which cuts that tensor back into named
shards and runs the stack on them.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from metaopt.cluster import Cluster
from metaopt.comm.agreement import agree
from metaopt.comm.faults import communicating
from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.comm.order_check import RollCall
from metaopt.comm.tensors import sum_tensors
from metaopt.errors import CheckpointError, MetaoptError, StrategyError
from metaopt.parameters.master_weights import Halving
from metaopt.parameters.placement import stored_part
from metaopt.parameters.shard import Shard, sum_per_tensor
from metaopt.parameters.table import Parameters, Slot
from metaopt.reduce.base import Update
from metaopt.reduce.gradient import Gradient
from metaopt.reduce.local import LocalEngine

REMEDY = (
    "Under DeepSpeed's stages 2 and 3, all ranks must use the same parameters in the same order. "
    "Use stage 1, or engine='native'."
)


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    # It compiles its extensions with ninja, which pip has put beside the interpreter.
    if (scripts := str(Path(sys.executable).parent)) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts])
    try:
        import deepspeed
    except ImportError as error:
        raise StrategyError(
            f"engine='deepspeed' needs DeepSpeed ({error}). Run: pip install deepspeed ninja"
        ) from None
    return deepspeed


class _Relay(torch.optim.Optimizer):
    """DeepSpeed puts its flat partition in the one group, and calls `step`."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.receiver: Callable[[torch.Tensor], None] | None = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self.receiver is not None:
            self.receiver(self.param_groups[0]["params"][0])


class DeepSpeedEngine(LocalEngine):
    """Stages 0 and 1, at which DeepSpeed sees the gradient only when the window closes."""

    def __init__(
        self, parameters: Parameters, group: Group, cluster: Cluster, zero: Mapping[str, Any]
    ) -> None:
        super().__init__(parameters, group, Halving(parameters.model, None))
        self.stage = zero["stage"]
        self.kind = f"DeepSpeed stage {self.stage}"
        self.shard_count = group.size if self.stage else 1
        self._offsets: dict[Shard, int] = {}
        self._config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": 0.0,  # Its default is not 0.
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                **zero,
                "overlap_comm": False,
                "sub_group_size": sys.maxsize,  # One flat partition, so one call of the relay.
                "stage3_param_persistence_threshold": 0,
            },
        }
        os.environ.setdefault("LOCAL_RANK", str(cluster.local_rank))

    def refresh(self) -> None:
        super().refresh()
        if (newest := self.parameters.slots[-1]).intake:
            raise MetaoptError(
                f"{newest.name} became trainable after compose, but DeepSpeed fixes its "
                "partitions at the start. Use engine='native'."
            )

    def _admit(self, slots: Sequence[Slot]) -> list[Shard]:
        if slots[0].intake:
            return []
        deepspeed = import_deepspeed(self.device)
        deepspeed.utils.logger.setLevel(max(deepspeed.utils.logger.level, logging.WARNING))
        # DeepSpeed would compile an all-reduce for CPU inference here. That takes minutes, behind a
        # lock file on which every later job hangs if this one is killed. Training does not need it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._relay = _Relay([slot.parameter for slot in slots])
        self._deepspeed, *_ = deepspeed.initialize(
            model=self.parameters.model, optimizer=self._relay, config=self._config
        )
        for slot in slots:
            slot.note_form()
            if self.stage == 0:
                self._offsets[Shard(slot)] = 0
            elif self.stage == 3 and (part := stored_part(slot.parameter)):
                flat = deepspeed.utils.safe_get_local_fp32_param(slot.parameter)
                self._offsets[Shard(slot, part)] = flat.storage_offset()
            elif fragment := getattr(slot.parameter, "_hp_mapping", None):
                own, flat = fragment.lp_fragment_address, fragment.hp_fragment_address
                self._offsets[Shard(slot, range(own.start, own.start + own.numel))] = flat.start
        return list(self._offsets)

    def sum_per_tensor(self, shards: Sequence[Shard], values: torch.Tensor) -> torch.Tensor:
        if self.stage == 0:
            return values
        return sum_per_tensor(self.group, len(self.parameters.slots), shards, values)

    def _share_weights(self, everything: bool) -> None:
        """DeepSpeed's own step publishes an update. It has no call for any other change."""
        if everything and self.stage in (1, 2):
            parts = {shard.slot: shard.part for shard in self.shards}
            for slot in self.parameters.slots:
                own, flat = parts.get(slot, range(0)), flat_view(slot.parameter)
                if own is not None:
                    flat[: own.start], flat[own.stop :] = 0, 0
            sum_tensors(self.group, [slot.parameter for slot in self.parameters.slots])

    def _close(self, factor: float, update: Update) -> None:
        weight, used, (fault,) = self._tally(self.parameters.slots, [self._fault is not None])
        self.items += weight
        outcomes: list[Exception | None] = []

        def receive(flat: torch.Tensor) -> None:
            outcomes.append(None)
            try:
                if weight and not fault:  # DeepSpeed has divided by the number of ranks.
                    gradients = self._gradients(flat, used)
                    buffers = list(gradients.values())
                    self._lend(gradients, buffers, factor * self.group.size / weight, update)
            except Exception as error:  # It must finish its step, or its next one is wrong.
                outcomes[0] = error
            for shard, offset in self._offsets.items() if self.stage else ():
                flat_view(flat)[offset:][: shard.weight.numel()].copy_(shard.weight.view(-1))

        if self._hand_over():
            self._relay.receiver = receive
            with communicating("DeepSpeed took its step"):
                self._deepspeed.step()
            self._relay.receiver = None
        if fault:
            agree(self.group, {}, self._fault)
        elif not weight:
            update(None)
        elif not outcomes:  # It found inf or NaN, and has dropped the gradient.
            nan = {self.parameters.slots[0]: torch.full((1,), math.nan, device=self.device)}
            self._run_update(Gradient([], [], nan, 1.0, self.group), update)
        elif outcomes[0] is not None:
            raise outcomes[0]

    def _hand_over(self) -> bool:
        """Give DeepSpeed the window's sum. Returns whether it has one to step on."""
        for slot in self.parameters.slots:
            total = self._sums.pop(slot, None)
            slot.parameter.grad = (
                torch.zeros_like(slot.parameter) if total is None else total.mul_(self._unit)
            )
        return True

    def _gradients(self, flat: torch.Tensor, used: set[Slot]) -> dict[Shard, torch.Tensor]:
        gradients = {}
        for shard in self.shards:
            if shard.slot in used:
                whole = flat.grad if self.stage else shard.slot.parameter.grad
                assert whole is not None
                offset, like = whole.storage_offset() + self._offsets[shard], shard.weight
                gradients[shard] = whole.as_strided(like.shape, like.stride(), offset)
        if self.stage == 0:
            for slot in self.parameters.slots:
                slot.parameter.grad = None
        return gradients


class PartitionedDeepSpeedEngine(DeepSpeedEngine):
    """Stages 2 and 3, at which DeepSpeed reduces gradients as backward makes them."""

    def call_the_roll(self, group: Group) -> None:
        """DeepSpeed pairs up ranks' tensors by the order in which they come, and checks nothing."""
        self._roll_call = RollCall(group, REMEDY)
        self._end_point = self._roll_call.point("had finished its backward pass")
        self._has_gradient = False
        if self.stage == 3:
            for name, module in self.parameters.model.named_modules():
                point = self._roll_call.point(f"entered {name or 'the model'}")
                module.register_forward_pre_hook(
                    functools.partial(self._enter, point), prepend=True
                )

    def _watch(self, slot: Slot) -> None:
        point = self._roll_call.point(f"got the gradient of {slot.name}")
        slot.parameter.register_hook(functools.partial(self._weigh, slot, point))

    def _enter(self, point: int, *_: Any) -> None:
        self._roll_call.answer(point)

    def _weigh(self, slot: Slot, point: int, gradient: torch.Tensor) -> torch.Tensor:
        if (weight := self._collecting) is None:
            raise MetaoptError(
                "Under DeepSpeed's stages 2 and 3, every gradient must come from this model's own "
                "optimizer.backward(loss). Use that, stage 1, or engine='native'."
            )
        self._roll_call.answer(point)
        self._has_collected = True
        self._received.add(slot)
        if not weight:
            return torch.zeros_like(gradient)
        self._used.add(slot)
        return gradient * weight

    def _run_backward(self, loss: torch.Tensor) -> None:
        # DeepSpeed arranges for these two in its own forward, which the user's loop does not call.
        self._deepspeed.optimizer.clear_backward_seen_flag()
        with loss.register_hook(lambda _: self._deepspeed._backward_prologue()):
            self._deepspeed.backward(loss, scale_wrt_gas=False)
        self._has_gradient = True

    def _add(self, gradients: dict[Slot, torch.Tensor], weight: float) -> None:
        raise MetaoptError(
            f"{next(iter(gradients)).name} had a .grad that DeepSpeed's stages 2 and 3 can't take "
            "in. Use optimizer.backward(loss), stage 1, or engine='native'."
        )

    def _end(self) -> None:
        self._roll_call.answer(self._end_point)

    def _hand_over(self) -> bool:
        has_gradient, self._has_gradient = self._has_gradient, False
        return has_gradient

    def _sum_state(self) -> Any:
        raise CheckpointError(
            "Under DeepSpeed's stages 2 and 3 an open window can't be saved. Save after an update."
        )
