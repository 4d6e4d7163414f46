"""Privacy at risk for the Laplace mechanism (Dandekar, 2019), and its cost model.

A release made at ε₀ is said to keep a stronger ε with confidence gamma. The published gamma is not
the probability that it does, so the exact probability comes with it. Always charge ε₀ to a budget.
"""

from fedmeta.privacy.risk_confidence import Risk, epsilon_for, from_noise
from fedmeta.privacy.risk_cost import CostModel, Price, cheapest
from fedmeta.privacy.risk_sampled import (
    JointRisk,
    SampledSensitivity,
    from_both,
    from_data,
    samples_needed,
    simulate_distances,
)

__all__ = [
    "CostModel",
    "JointRisk",
    "Price",
    "Risk",
    "SampledSensitivity",
    "cheapest",
    "epsilon_for",
    "from_both",
    "from_data",
    "from_noise",
    "samples_needed",
    "simulate_distances",
]
