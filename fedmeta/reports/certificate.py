"""What a vote's row guarantees, in words."""

from fedmeta.config.schema import Config
from fedmeta.core.files import Json
from fedmeta.core.progress import counted
from fedmeta.evaluation.settings import BOUND, CERTIFIED
from fedmeta.reports.names import percent


def is_vote(row: Json) -> bool:
    return CERTIFIED in row


def certified(config: Config, row: Json) -> str:
    return (
        f"{percent(row[CERTIFIED])} of its answers are right and certified, so that "
        f"{counted(config.eval.tolerate, 'hostile client')} could not have changed them."
    )


def bounded(config: Config, row: Json) -> str:
    """The bound covers all the cohorts that the run's attackers hold, however many they are."""
    last = config.pretrain.rounds + config.attack_schedule[-1]
    held = [] if row["model"] == "clean" else config.hostile_cohorts(last)
    tolerate = config.eval.tolerate
    most = f"could pass {percent(row[BOUND])} success with this trigger"
    if len(held) <= tolerate:
        return f"No attack by {counted(tolerate, 'client')} {most}."
    return (
        f"The attackers hold {len(held)} of {config.federation.cohorts} cohorts, and the vote "
        f"tolerates {tolerate}. No attack from those cohorts {most}."
    )
