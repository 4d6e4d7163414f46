"""What DP training and the private statistics promise, in words."""

from fedmeta.core.files import Json

NEIGHBOURS = "Two federations are neighbours if they differ in all of one client's data."


def of_training(training: Json) -> str:
    rate = training["sampling_rate"]
    how = (
        f"Updates were clipped to a norm of {training['clip']:g} and given equal weights, with "
        f"Gaussian noise of {training['noise_multiplier']:.3g} times that, for "
        f"{training['rounds']:,} rounds."
    )
    if training["seeded"]:
        would_be = training["epsilon_if_secret"]
        return (
            f"Training was a simulation of DP, and protects nobody: its sampling and noise follow "
            f"a seed. {how}"
        ) + (
            f" Drawn in secret, they would give ε = {would_be:g}, δ = {training['delta']:g}."
            if would_be is not None
            else ""
        )
    sampling = (
        f"That counts on Poisson sampling at a rate of {rate:.3g}, so it holds only against those "
        "who cannot learn who took part in a round."
        if rate < 1
        else "Every client was asked in every round, so no amplification by sampling is claimed."
    )
    return (
        f"The global models of all rounds together are differentially private for each honest "
        f"client, with ε = {training['epsilon']:g}, δ = {training['delta']:g}. {sampling} {how}"
    )


def total(statistics: Json, training: Json | None) -> Json | None:
    """Return the guarantee of models and statistics together, if there is one."""
    if not training or training["seeded"]:
        return None
    return {key: float(f"{statistics[key] + training[key]:.12g}") for key in ("epsilon", "delta")}


def of_statistics(statistics: Json, training: Json | None) -> str:
    promise = (
        "These statistics together are differentially private for each client, with "
        f"ε = {statistics['epsilon']:g}, δ = {statistics['delta']:g}, given the global model."
    )
    if both := total(statistics, training):
        return (
            f"{promise} Training was private too, and the two add up: the models and the "
            f"statistics together have ε = {both['epsilon']:g}, δ = {both['delta']:g}, under the "
            f"conditions of training's guarantee. {NEIGHBOURS}"
        )
    return (
        f"{promise} That is a condition: the model was trained without that protection, and every "
        "client's figures depend on it, so one client can move the others' figures through the "
        f"model. This ε does not cover that, nor the model itself. {NEIGHBOURS}"
    )
