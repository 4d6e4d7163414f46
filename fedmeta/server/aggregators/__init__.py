"""Published rules by which a server combines updates that it does not trust."""

from fedmeta.config.defense import DefenseConfig
from fedmeta.errors import ConfigError
from fedmeta.server.aggregators.base import Defense


def create_defense(settings: DefenseConfig) -> Defense:
    """Build the built-in rule that `settings` name."""
    # Imported here, since users' code imports `base` and should load neither Flower nor SciPy.
    from fedmeta.server.aggregators import clipping, coordinatewise, flame, krum
    from fedmeta.server.aggregators.fltrust import FLTrust
    from fedmeta.server.aggregators.foolsgold import FoolsGold
    from fedmeta.server.aggregators.geometric_median import GeometricMedian

    noise = settings.noise
    match settings.name:
        case "clip":
            return clipping.Clip(settings.norm, noise=0)
        case "clip_noise":
            return clipping.Clip(settings.norm, noise=clipping.NOISE if noise is None else noise)
        case "median":
            return coordinatewise.Median()
        case "trimmed_mean":
            return coordinatewise.TrimmedMean(settings.attackers)
        case "krum":
            return krum.MultiKrum(settings.attackers, select=1)
        case "multi_krum":
            return krum.MultiKrum(settings.attackers, select=settings.select)
        case "bulyan":
            return krum.Bulyan(settings.attackers)
        case "geometric_median":
            return GeometricMedian()
        case "foolsgold":
            return FoolsGold(settings.confidence)
        case "fltrust":
            return FLTrust()
        case "flame":
            return flame.Flame(flame.NOISE if noise is None else noise)
    raise ConfigError(f"defense={settings.name} is not one of the server's built-in rules.")
