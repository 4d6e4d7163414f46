"""Whether synthetic data may be published."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """What the attacks on a synthetic release found. Passing them is no formal guarantee.

    Attributes:
        disclosures: A message for each attack that succeeded, which says what would stop it.
    """

    disclosures: list[str]

    @property
    def publishable(self) -> bool:
        return not self.disclosures

    def __bool__(self) -> bool:
        return self.publishable
