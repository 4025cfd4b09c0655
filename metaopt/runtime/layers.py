"""The two layers that every stack has, and that no toggle names."""

from metaopt.comm.meter import span
from metaopt.parameters.update import step_on_shards
from metaopt.plugin.base import Layer
from metaopt.plugin.job import Run


class UserOptimizer(Layer):
    """The innermost layer, at which all calls end."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def step(self) -> None:
        engine = self._run.engine
        assert engine.gradient is not None
        shards, finished = engine.gradient.read(), engine.gradient.finished
        for shard in shards if finished else ():
            if shard.slot in finished:
                shard.weight.sub_(shard.gradient, alpha=float(shard.group["lr"]))
        for optimizer in engine.parameters.optimizers:
            own = [s for s in shards if s.slot.optimizer is optimizer and s.slot not in finished]
            step_on_shards(optimizer, own)

    def synchronize(self) -> None:
        pass

    def closes_window(self) -> bool:
        return True

    def loss_scale(self) -> float | None:
        return None


class CountUpdates(Layer):
    """Sits just outside the `rule` tier: a step that gets this far is an update."""

    def step(self) -> None:
        with span("update"), self._run.engine.updating():
            self.inner.step()
        self._run.outcome.applied = True
        self._run.updates += 1
