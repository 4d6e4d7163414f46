"""A checked query, ready for its noise, and the form of its answer."""

import copy
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any

from fedmeta.privacy import at_risk, checks, samplers
from fedmeta.privacy.additive import Additive
from fedmeta.privacy.errors import LedgerError, PrivacyError
from fedmeta.privacy.gaussian import Gaussian
from fedmeta.privacy.geometric import Geometric
from fedmeta.privacy.laplace import Laplace
from fedmeta.privacy.rational import nearest
from fedmeta.privacy.staircase import Staircase

FORMAT = 2
ADDITIVE = ("laplace", "geometric", "staircase", "gaussian")
_SETTINGS = (
    "query",
    "mechanism",
    "epsilon",
    "delta",
    "rows",
    "bounds",
    "edges",
    "categories",
    "rest",
)

charged: ContextVar[tuple[float, float]] = ContextVar("charged", default=(math.inf, math.inf))
"""The ε and δ that a ledger is charging for the draw in progress."""


@dataclass(frozen=True, kw_only=True)
class Query:
    """A question whose input has been checked. No noise is drawn until `answer`.

    Example:
        >>> ledger.answer(query, purpose="mean age")
    """

    epsilon: float
    delta: float
    _public: dict[str, Any]
    _draw: Callable[[], dict[str, Any]] = field(repr=False)

    def answer(self) -> dict[str, Any]:
        """Draw the noise, and return the noisy `value` with public facts about it, fit for JSON.

        Every call draws anew, and so spends ε and δ again.
        """
        epsilon, delta = charged.get()
        if epsilon < self.epsilon or delta < self.delta:
            raise LedgerError(
                f"The query costs epsilon {self.epsilon} and delta {self.delta}, more than the "
                f"charge of epsilon {epsilon} and delta {delta}. Nothing was spent. "
                "Use ledger.answer(query, purpose=...)."
            )
        return {"format": FORMAT, "value": None, **copy.deepcopy(self._public), **self._draw()}

    def matches(self, answer: object) -> bool:
        """Tell whether a stored answer is to a question with these same public settings."""
        return isinstance(answer, dict) and all(
            answer.get(name) == self._public.get(name) for name in _SETTINGS
        )


class Terms:
    """A mechanism's name, ε and δ, checked against each other. It builds queries at that price."""

    def __init__(
        self, mechanism: str, epsilon: float, delta: float, choices: Sequence[str] = ADDITIVE
    ) -> None:
        self.mechanism = checks.one_of("mechanism", mechanism, choices)
        self.epsilon, self.delta = checks.price(epsilon, delta)
        if self.delta and mechanism not in ("gaussian", "smooth"):
            raise PrivacyError(f"The {mechanism} mechanism uses no delta. Leave it out, or give 0.")
        if mechanism == "gaussian" and not self.delta:
            raise PrivacyError("The gaussian mechanism needs a delta above 0, such as 1e-6.")
        if mechanism not in ("staircase", "smooth"):
            samplers.require_opendp()

    def query(self, draw: Callable[[], dict[str, Any]], **facts: Any) -> Query:
        """Prepare a query. `draw` returns the answer's `value`, and any other noisy fields."""
        terms = {"mechanism": self.mechanism, "epsilon": self.epsilon, "delta": self.delta}
        unknown = dict.fromkeys(["sensitivity", "expected_error", "margin"])
        public = {**terms, "hardened": True, **unknown, **facts}
        return Query(epsilon=self.epsilon, delta=self.delta, _public=public, _draw=draw)

    def noise(self, reach: int, moved: int = 1) -> Additive:
        """Return the noise for totals of which a replaced row moves `moved`, each by `reach`."""
        if self.mechanism == "gaussian":
            sensitivity = reach * math.sqrt(moved)  # as a float, √2 is too large, which is safe
            return Gaussian(epsilon=self.epsilon, delta=self.delta, sensitivity=sensitivity)
        if self.mechanism == "staircase":
            return Staircase(epsilon=_part(self.epsilon, moved), sensitivity=reach)
        kind = Laplace if self.mechanism == "laplace" else Geometric
        return kind(epsilon=self.epsilon, sensitivity=reach * moved)

    def risk(self, outputs: int) -> dict[str, Any]:
        """Return the answer's field `at_risk`, at the level that is cheapest to promise."""
        if self.mechanism != "laplace":
            return {}
        # The compensation does not affect that level.
        price = at_risk.cheapest(epsilon0=self.epsilon, compensation=1, people=1, outputs=outputs)
        risk = at_risk.from_noise(epsilon=price.epsilon, epsilon0=self.epsilon, outputs=outputs)
        return {"at_risk": asdict(risk)}

    def on_integers(
        self,
        totals: list[int],
        finish: Callable[[list[float]], Any],
        *,
        reach: int,
        moved: int = 1,
        unit: Fraction = Fraction(1),
        **facts: Any,
    ) -> Query:
        """Prepare additive noise on exact integers, where no rounding can widen the sensitivity.

        Args:
            totals: The true answers.
            finish: Turns their noisy forms into the value that is published.
            reach: The most that replacing a row moves one total.
            moved: How many totals it can move.
            unit: The size of 1 in the published value's terms.
            facts: More for the answer.
        """
        noise = self.noise(reach, moved)
        sizes = in_units(
            unit,
            sensitivity=reach * moved if isinstance(noise, Staircase) else noise.sensitivity,
            expected_error=noise.expected_loss,
            margin=noise.margin(),
        )
        facts |= sizes | self.risk(len(totals))
        return self.query(lambda: {"value": finish(add_noise(noise, totals))}, **facts)


def add_noise(noise: Additive, totals: list[int]) -> list[float]:
    if isinstance(noise, Staircase):  # it releases one number at a time
        return [noise.release(total) for total in totals]
    return list(noise.release(totals).tolist())


def in_units(unit: Fraction, **sizes: float) -> dict[str, float]:
    """Multiply each size by `unit`, keeping it finite for JSON."""
    return {name: nearest(Fraction(nearest(size)) * unit) for name, size in sizes.items()}


def _part(epsilon: float, parts: int) -> float:
    """Return one of `parts` equal shares of ε, rounded down."""
    if parts == 1:
        return epsilon
    if not (part := math.nextafter(epsilon / parts, 0)):
        raise PrivacyError(f"An epsilon of {epsilon} is too small to split. Use another mechanism.")
    return part
