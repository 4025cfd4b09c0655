"""Replicas that may die and join while the others train on."""

from dataclasses import dataclass, replace

from metaopt.plugin import Context, ModelTier, Refusal, option, register


@register
class Elastic(ModelTier):
    """Each replica is a job of its own, and every mean is over those that finished the block.

    With no member of the `replica` tier, the live replicas' gradients meet in every window. One
    that joins takes its state from a live one inside `compose`, and counts from the next block.

        metaopt launch --replicas 3 --max-restarts 9 --set elastic=true train.py

    torchft's lighthouse decides who takes part.
    """

    name = "elastic"
    order = -10  # It decides what a replica is, for all the others.

    @dataclass
    class Config:
        min_replicas: int = option(1, "With fewer alive, the others wait.", at_least=1)
        timeout: float = option(
            60.0, "Seconds that they wait for more, or for the lighthouse.", above=0, at_most=86400
        )

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not (replicas := context.elastic_replicas):
            return Refusal("this job is no replica. Start it with metaopt launch --replicas N.")
        if (least := cls.config_in(context).min_replicas) > replicas:
            return Refusal(f"min_replicas is {least}, but there can be only {replicas} replicas.")
        if not (reducer := context.reducer).subgroups:
            return Refusal(f"{reducer.name} updates from its own gradient. {reducer.remedy}")
        for member in context.members:
            if member.tier == "replica" and not member.allows_elastic(member.config_in(context)):
                return Refusal(f"with these options, {member.name} needs all replicas to be there.")
        return True

    @classmethod
    def narrow(cls, context: Context) -> Context:
        return replace(context, is_elastic=True)

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        return [f"this job is one of up to {context.elastic_replicas} replicas"]

    def stats(self) -> dict[str, float]:
        return {"replicas": self.job.live_replicas}
