"""DeepSpeed's ZeRO as the engine: it partitions, reduces and gathers, and the stack updates.

ZeRO hands an optimizer one flat tensor, on which LARS or a skipped parameter would be silently
wrong. So DeepSpeed gets a relay in the optimizer's place, which cuts that tensor back into named
shards and runs the stack on them.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch

from metaopt.comm.faults import communicating
from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.comm.order_check import OrderCheck
from metaopt.comm.tensors import sum_tensors
from metaopt.errors import CheckpointError, MetaoptError, StrategyError
from metaopt.options.environment import overridden
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param, ParameterTable
from metaopt.reduce.local import LocalReducer
from metaopt.reduce.reducer import Consumer, Peers, Reduced, Totals
from metaopt.reduce.settings import ReducerSettings

REMEDY = (
    "Under DeepSpeed's stages 2 and 3, all ranks must use the same parameters in the same order. "
    "Use stage 1, or engine='native'."
)


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    try:
        import deepspeed
    except ImportError as error:
        raise StrategyError(
            f"engine='deepspeed' needs DeepSpeed ({error}). Run: pip install deepspeed"
        ) from None
    return deepspeed


def device_variables(device: torch.device) -> dict[str, str]:
    """DeepSpeed takes the local rank for the index of its GPU, though a task may see only one.

    Its `device_rank` would not do: stage 3 reads the variable itself. Open MPI's has to match it.
    """
    names = {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"} & os.environ.keys()
    return {} if device.index is None else dict.fromkeys(names, str(device.index))


class _Relay(torch.optim.Optimizer):
    """DeepSpeed puts its flat partition in the one group, and calls `step`."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.receiver: Callable[[torch.Tensor], None] | None = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self.receiver is not None:
            self.receiver(self.param_groups[0]["params"][0])


class DeepSpeedReducer(LocalReducer):
    """Stages 0 and 1, at which DeepSpeed sees the gradient only when the window closes."""

    can_admit_later = reduces_apart_from_update = False

    def __init__(
        self,
        table: ParameterTable,
        masters: MasterWeights,
        group: Group,
        settings: ReducerSettings,
        local_rank: int,
    ) -> None:
        super().__init__(table, masters, group)
        self.stage = settings.stage
        self.kind = f"DeepSpeed stage {self.stage}"
        if self.stage:
            self.peers = Peers(group, group, group.alone())
        self._offsets: dict[Shard, int] = {}
        self._config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": 0.0,  # Its default is not 0.
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                **settings.to_deepspeed(),
                "overlap_comm": False,
                "sub_group_size": sys.maxsize,  # One flat partition, so one call of the relay.
                "stage3_param_persistence_threshold": 0,
            },
        }
        os.environ.setdefault("LOCAL_RANK", str(local_rank))

    def _lay_out(self, params: Sequence[Param]) -> list[Shard]:
        deepspeed = import_deepspeed(self.group.device)
        deepspeed.utils.logger.setLevel(max(deepspeed.utils.logger.level, logging.WARNING))
        # DeepSpeed would compile an all-reduce for CPU inference here. That takes minutes, behind a
        # lock file on which every later job hangs if this one is killed. Training does not need it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._relay = _Relay([param.tensor for param in params])
        with overridden(device_variables(self.group.device)):
            self._deepspeed, *_ = deepspeed.initialize(
                model=self.table.model, optimizer=self._relay, config=self._config
            )
        for param in params:
            param.note_form()
            if self.stage == 0:
                self._offsets[Shard(param)] = 0
            elif self.stage == 3 and (part := param.placement.stored):
                flat = deepspeed.utils.safe_get_local_fp32_param(param.tensor)
                self._offsets[Shard(param, part)] = flat.storage_offset()
            elif fragment := getattr(param.tensor, "_hp_mapping", None):
                own, flat = fragment.lp_fragment_address, fragment.hp_fragment_address
                self._offsets[Shard(param, range(own.start, own.start + own.numel))] = flat.start
        return list(self._offsets)

    def publish(self, params: Set[Param] | None) -> None:
        """DeepSpeed's own step publishes an update. It has no call for any other change."""
        if params is None and self.stage == 3:  # It keeps some whole weights after a forward pass.
            self._deepspeed.empty_partition_cache()
        if params is None and self.stage in (1, 2):
            parts = {shard.param: shard.part for shard in self._offsets}
            for param in self.table.params:
                own, flat = parts.get(param, range(0)), flat_view(param.tensor)
                if own is not None:
                    flat[: own.start], flat[own.stop :] = 0, 0
            sum_tensors(self.group, [param.tensor for param in self.table.params])

    def reduce(self, totals: Totals, consume: Consumer) -> None:
        outcomes: list[Exception | None] = []

        def receive(flat: torch.Tensor) -> None:
            outcomes.append(None)
            try:
                gradients = self._gradients(flat, totals.used)
                # DeepSpeed has divided by the number of ranks.
                factor = totals.factor * self.group.size / totals.weight
                consume(Reduced(gradients, list(gradients.values()), factor))
            except Exception as error:  # It must finish its step, or its next one is wrong.
                outcomes[0] = error

        self._hand_over()
        self._step(receive)
        if not outcomes:  # It found inf or NaN, and has dropped the gradient.
            consume(None)
        elif outcomes[0] is not None:
            raise outcomes[0]

    def _step(self, receive: Callable[[torch.Tensor], None]) -> None:
        def receive_and_write(flat: torch.Tensor) -> None:
            receive(flat)
            for shard, offset in self._offsets.items() if self.stage else ():
                flat_view(flat)[offset:][: shard.weight.numel()].copy_(shard.weight.view(-1))

        self._relay.receiver = receive_and_write
        with communicating("DeepSpeed took its step"):
            self._deepspeed.step()
        self._relay.receiver = None

    def _hand_over(self) -> None:
        """Give DeepSpeed the window's sum."""
        for param in self.table.params:
            total = self._sums.pop(param, None)
            param.tensor.grad = (
                torch.zeros_like(param.tensor) if total is None else total.mul_(self._divisor)
            )

    def _gradients(self, flat: torch.Tensor, used: Set[Param]) -> dict[Shard, torch.Tensor]:
        gradients = {}
        for shard, offset in self._offsets.items():
            if shard.param in used:
                whole, like = flat.grad if self.stage else shard.param.tensor.grad, shard.weight
                assert whole is not None
                start = whole.storage_offset() + offset
                gradients[shard] = whole.as_strided(like.shape, like.stride(), start)
        if self.stage == 0:
            for param in self.table.params:
                param.tensor.grad = None
        return gradients


class PartitionedDeepSpeedReducer(DeepSpeedReducer):
    """Stages 2 and 3, at which DeepSpeed reduces gradients as backward makes them.

    It pairs up the ranks' tensors by the order in which they come, so that order is checked here.
    """

    uses_shared_groups = True
    _has_gradient = False

    def admit(self, params: Sequence[Param]) -> list[Shard]:
        shards = self._lay_out(params)
        check = self._order_check = OrderCheck(self.group, REMEDY)
        self._end_point = check.point("had finished its backward pass")
        for param in params:
            point = check.point(f"got the gradient of {param.name}")
            param.tensor.register_hook(functools.partial(self._weigh, param, point))
        for name, module in self.table.model.named_modules() if self.stage == 3 else ():
            point = check.point(f"entered {name or 'the model'}")
            module.register_forward_pre_hook(functools.partial(self._enter, point), prepend=True)
        return shards

    def _enter(self, point: int, *_: Any) -> None:
        self._order_check.reach(point)

    def _weigh(self, param: Param, point: int, gradient: torch.Tensor) -> torch.Tensor:
        if not self.in_backward:
            raise MetaoptError(
                "Under DeepSpeed's stages 2 and 3, every gradient must come from this model's own "
                "optimizer.backward(loss). Use that, stage 1, or engine='native'."
            )
        self._order_check.reach(point)
        self.batch.has_begun = True
        counted = self.batch.count(param, gradient)
        return torch.zeros_like(gradient) if counted is None else counted * self.batch.unit

    def backward(self, loss: torch.Tensor) -> None:
        # DeepSpeed arranges for these two in its own forward, which the user's loop does not call.
        self._deepspeed.optimizer.clear_backward_seen_flag()
        with loss.register_hook(lambda _: self._deepspeed._backward_prologue()):
            self._deepspeed.backward(loss, scale_wrt_gas=False)
        self._has_gradient = True

    def _add(self, gradients: dict[Param, torch.Tensor], factor: float) -> None:
        raise MetaoptError(
            f"{next(iter(gradients)).name} had a .grad that DeepSpeed's stages 2 and 3 can't take "
            "in. Use optimizer.backward(loss), stage 1, or engine='native'."
        )

    def end(self) -> None:
        super().end()
        self._order_check.reach(self._end_point)

    def _hand_over(self) -> None:
        self._has_gradient = False

    def release(self) -> None:
        if self._has_gradient:  # Only a step makes DeepSpeed forget it.
            self._has_gradient = False
            self._step(lambda flat: None)

    def state_dict(self) -> Any:
        raise CheckpointError(
            "Under DeepSpeed's stages 2 and 3 an open window can't be saved. Save after an update."
        )
