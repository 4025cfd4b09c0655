"""How the Accelerator saves and loads a run, and writes a model."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch
from torch import nn

from metaopt.checkpoint import load, save
from metaopt.cluster import Cluster
from metaopt.comm.agreement import agree, together
from metaopt.comm.deadlock import expecting_all
from metaopt.errors import CheckpointError, MetaoptError
from metaopt.integrations.accelerate import folder as folders
from metaopt.integrations.accelerate.composing import Composer
from metaopt.integrations.accelerate.meetings import Callers, Meetings
from metaopt.integrations.accelerate.whole import (
    State,
    has_parts,
    holding,
    lacks_values,
    made_whole,
    whole_state,
)
from metaopt.integrations.grid import share_generators
from metaopt.model.names import modules_in, plain_name
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.runtime.replaced import replaced
from metaopt.topology import Grid

Folder = str | os.PathLike[str]

_SCRIPT = "script.pt"
_HAS_RUN_HOOKS = (
    "has run its hooks. Another rank's hook may use a tensor that takes all ranks, such as a copy "
    "of a split parameter. Make such copies, as for an EMAModel, before prepare."
)


class SavingAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """All ranks may make these calls, or only some. The others then join in when they next meet."""

    step: int
    sync_gradients: bool
    _cluster: Cluster
    _grid: Grid
    _meetings: Meetings
    _composer: Composer

    def _services(self) -> dict[str, Callable[..., Any]]:
        return {
            "save_state": self._save_state,
            "get_state_dict": self._state_for_callers,
            "save_pretrained": self._state_for_callers,
            "state_dict": self._state_for_lone_callers,
            "save_model": self._state_for_writers,
            "optimizer.state_dict": self._state_of_optimizer,
        }

    @property
    def _composed(self) -> list[ComposedOptimizer]:
        return [optimizer.optimizer for optimizer in self._optimizers if optimizer.is_composed]

    # A model

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> nn.Module:
        """A prepared model has no wrapper around it, unless the script has compiled it."""
        return model if keep_torch_compile else modules_in(model)[""]

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Whole weights. Those that had to be gathered are in full precision, and on the CPU."""
        if not lacks_values(model):
            return super().get_state_dict(model, unwrap)
        return self._meetings.request("get_state_dict", *self._address_of(model))

    def save_model(
        self, model: nn.Module, save_directory: Folder, *args: Any, **kwargs: Any
    ) -> None:
        """Write whole weights. Only a rank that writes holds them all, on its CPU."""
        if not lacks_values(model):
            super().save_model(model, save_directory, *args, **kwargs)
            return
        state = self._meetings.request("save_model", *self._address_of(model))
        with replaced(self, get_state_dict=lambda model: state or None):
            super().save_model(model, save_directory, *args, **kwargs)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Collective if `obj` holds sharded or split tensors, which are then written whole."""
        if has_parts(obj):
            self._meetings.meet("saves sharded or split tensors")
        super().save(made_whole(obj), f, safe_serialization)

    def _address_of(self, module: nn.Module) -> tuple[int, str]:
        """By which the other ranks find it."""
        for number, model in enumerate(self._models):
            for name, each in model.named_modules():
                if each is module:
                    return number, plain_name(name)
        raise MetaoptError(
            f"This {type(module).__name__} has sharded, split or halved weights, but is no part of "
            "a prepared model. Call metaopt.full_state_dict(model) on all ranks."
        )

    def _state_for_callers(self, callers: Callers, number: int, name: str = "") -> State:
        return whole_state(modules_in(self._models[number])[name], keeps=callers.is_one)

    def _state_for_lone_callers(self, callers: Callers, number: int, _: object) -> State:
        are_all = len(callers.ranks) == self._cluster.world_size
        return {} if are_all else self._state_for_callers(callers, number)

    def _state_for_writers(self, callers: Callers, number: int, name: str) -> State:
        on_each_node = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if on_each_node else self.is_main_process
        return whole_state(modules_in(self._models[number])[name], writes and callers.is_one)

    def _state_of_optimizer(self, callers: Callers, number: int) -> Any:
        return self._optimizers[number].optimizer.full_state_dict(main_only=callers.ranks == [0])

    # Saving a run

    def save_state(self, output_dir: Folder | None = None, safe_serialization: bool = True) -> Path:
        """Save all that the run needs to go on, to a folder that the ranks share."""
        if output_dir is None and not self.project_configuration.automatic_checkpoint_naming:
            raise CheckpointError(
                "save_state needs a folder, or a ProjectConfiguration with "
                "automatic_checkpoint_naming."
            )
        given = None if self.project_configuration.automatic_checkpoint_naming else output_dir
        saved: Path = self._meetings.request("save_state", _local(given), safe_serialization)
        return saved

    def _save_state(self, callers: Callers, given: Path | None, is_safe: bool) -> Path:
        """Collective."""
        everyone, config = self._cluster.everyone, self.project_configuration
        self._composer.settle()
        with together(everyone):
            if len(self._optimizers) > 1 and not self.sync_gradients:
                raise CheckpointError(
                    "With several optimizers, a checkpoint can't hold the gradients of an update "
                    "that is not complete. Call save_state when sync_gradients is true."
                )
            folder = given or self._numbered_root() / f"checkpoint_{config.iteration}"
            if given is None and folders.is_complete(folder):
                raise CheckpointError(
                    f"{folder} holds a checkpoint already. Resume with load_state, or set "
                    "project_configuration.iteration to a higher number."
                )
        has_all_models = self._save_models(callers, folder, is_safe)
        name = everyone.gather_objects(secrets.token_hex(8))[0]
        data = folders.data_in(folder, name)
        for number, optimizer in enumerate(self._composed):
            model = driver_of(optimizer).job.table.model
            save(data / f"optimizer-{number}", model, optimizer, frozen=has_all_models)
        with together(everyone), _as_checkpoint_error(folder, "written"):
            script = made_whole(self._script())
            if callers.is_first:
                folders.write_whole(data / _SCRIPT, lambda path: torch.save(script, path))
                folders.commit(folder, name)
                if given is None and config.total_limit:
                    for old in _superseded(folder, config.total_limit):
                        shutil.rmtree(old)
        config.iteration += 1
        return folder

    def _save_models(self, callers: Callers, folder: Path, is_safe: bool) -> bool:
        """Collective. Run the hooks, and write the weights. Returns whether hooks took none."""
        hooks = list(self._save_model_state_pre_hook.values()) if callers.is_one else []
        weights = [whole_state(model, callers.is_first or bool(hooks)) for model in self._models]
        with together(self._cluster.everyone), _as_checkpoint_error(folder, "written"):
            folder.mkdir(parents=True, exist_ok=True)
        with self._running_hooks(), contextlib.ExitStack() as stack:
            for model, state in zip(self._models, weights, strict=True):
                if hooks and lacks_values(model):
                    stack.enter_context(holding(model, state))
            models = list(self._models)
            for hook in hooks:
                hook(models, weights, str(folder))
        with together(self._cluster.everyone), _as_checkpoint_error(folder, "written"):
            for number, state in enumerate(weights if callers.is_first else ()):
                folders.write_weights(folder, number, state, is_safe)
        share_generators(self._cluster, self._grid)  # A hook may have drawn from one rank's.
        return not self._cluster.everyone.largest([len(weights) < len(self._models)])[0]

    @contextlib.contextmanager
    def _running_hooks(self) -> Iterator[None]:
        """Collective. As `together`, but a hook that waits for the other ranks ends the job."""
        everyone = self._cluster.everyone
        try:
            yield
        except Exception as error:
            with expecting_all(everyone, _HAS_RUN_HOOKS):
                agree(everyone, {}, error)
        with expecting_all(everyone, _HAS_RUN_HOOKS):
            agree(everyone, {})

    def _script(self) -> dict[str, Any]:
        """The state that lies outside the models and the optimizers."""
        return {
            "step": self.step,
            "sync_gradients": self.sync_gradients,
            "iteration": self.project_configuration.iteration + 1,
            "optimizers": len(self._optimizers),
            **{kind: [each.state_dict() for each in things] for kind, things in self._stateful()},
        }

    def _stateful(self) -> Iterator[tuple[str, list[Any]]]:
        yield "schedulers", self._schedulers
        yield "loaders", [loader.order for loader in self._dataloaders]
        yield "registered objects", self._custom_objects

    def _numbered_root(self) -> Path:
        if (root := _local(self.project_dir)) is None:
            raise CheckpointError("automatic_checkpoint_naming needs a project_dir.")
        return root / "checkpoints"

    # Loading a run

    def load_state(
        self,
        input_dir: Folder | None = None,
        load_kwargs: dict[str, Any] | None = None,
        *,
        strict: bool = True,
        map_location: str | None = None,
    ) -> None:
        """Collective. Go on from what this class or the stock one has saved, on any ranks."""
        self._meetings.meet("loads a checkpoint")
        self._composer.settle()
        everyone, facts = self._cluster.everyone, dict[str, str]()
        with together(everyone, facts):
            folder = _local(input_dir) or self._newest()
            if not folders.is_complete(folder):
                raise CheckpointError(f"{folder} holds no save_state that has finished.")
            data = folders.committed(folder)
            facts["the checkpoint that they found"] = str(data and data.name)
            script = None if data is None else self._read_script(data)
        models = list(self._models)
        with self._running_hooks():
            for hook in self._load_model_state_pre_hook.values():
                hook(models, str(folder))
        roots = [driver_of(optimizer).job.table.model for optimizer in self._composed]
        restored = {module for root in roots for module in root.modules()} if data else set()
        with together(everyone), _as_checkpoint_error(folder, "loaded"):
            for number, model in enumerate(models):
                if model not in restored:
                    _load_weights(model, folders.read_weights(folder, number), strict)
        if data is None or script is None:
            self._load_stock_state(folder, load_kwargs)
        else:
            for number, (root, optimizer) in enumerate(zip(roots, self._composed, strict=True)):
                load(data / f"optimizer-{number}", root, optimizer)
            with together(everyone):
                self._load_script(script)
        share_generators(self._cluster, self._grid)

    def _newest(self) -> Path:
        if not self.project_configuration.automatic_checkpoint_naming:
            raise CheckpointError(
                "load_state needs a folder, or a ProjectConfiguration with "
                "automatic_checkpoint_naming."
            )
        root = self._numbered_root()
        if not (complete := list(filter(folders.is_complete, folders.numbered_in(root)))):
            raise CheckpointError(f"{root} holds no save_state that has finished.")
        return complete[-1]

    def _read_script(self, data: Path) -> dict[str, Any]:
        with _as_checkpoint_error(data / _SCRIPT, "loaded"):
            # As for the stock class, a registered object's state may be any Python object.
            script: dict[str, Any] = torch.load(data / _SCRIPT, "cpu", weights_only=False)
        counts = {kind: (len(script[kind]), len(things)) for kind, things in self._stateful()}
        counts["optimizers"] = script["optimizers"], len(self._optimizers)
        for kind, (saved, own) in counts.items():
            # A script may prepare only its models, to evaluate them, or further loaders later.
            if saved != own and (
                kind == "registered objects" or (saved < own and kind != "loaders")
            ):
                raise CheckpointError(
                    f"{data.parents[1]} was saved with {saved} {kind}, but this run has {own}."
                )
        return script

    def _load_script(self, script: dict[str, Any]) -> None:
        self.step, self.project_configuration.iteration = script["step"], script["iteration"]
        self.sync_gradients = script["sync_gradients"]
        for kind, things in self._stateful():
            for thing, state in zip(things, script[kind], strict=False):
                thing.load_state_dict(state)

    def _load_stock_state(self, folder: Path, load_kwargs: dict[str, Any] | None) -> None:
        """Collective. Every rank reads each optimizer's whole state."""
        with (
            together(self._cluster.everyone),
            _as_checkpoint_error(folder, "loaded"),
            replaced(self, _models=[], _load_model_state_pre_hook={}),
        ):
            super().load_state(str(folder), load_kwargs, map_location="cpu")


def _local(folder: Folder | None) -> Path | None:
    if "://" in str(folder):
        raise CheckpointError(f"{folder} is no path in a folder that all ranks share.")
    return None if folder is None else Path(folder).expanduser().absolute()


def _superseded(newest: Path, limit: int) -> list[Path]:
    """The earlier folders beyond the limit. One that a kill left unfinished does not count."""
    numbered = folders.numbered_in(newest.parent)
    earlier = numbered[: numbered.index(newest)]
    kept = [folder for folder in reversed(earlier) if folders.is_complete(folder)][: limit - 1]
    return [folder for folder in earlier if folder not in kept]


def _load_weights(model: nn.Module, state: State, strict: bool) -> None:
    """Of tied weights, safetensors has kept one name."""
    model = modules_in(model)[""]
    state = {plain_name(name): value for name, value in state.items()}
    own = model.state_dict(keep_vars=True)
    values = {id(own[name]): value for name, value in state.items() if name in own}
    tied = {name: values[id(tensor)] for name, tensor in own.items() if id(tensor) in values}
    model.load_state_dict(tied | state, strict)


@contextlib.contextmanager
def _as_checkpoint_error(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except MetaoptError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} can't be {action}: {error!r:.300}") from error
