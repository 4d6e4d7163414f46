"""Whether a federation's ledger can pay for a run."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import filelock

from fedmeta.config.schema import Config
from fedmeta.config.sections import LedgerConfig
from fedmeta.core.errors import ConfigError
from fedmeta.core.extras import require
from fedmeta.core.files import user_path
from fedmeta.experiment.schedule import make_schedule
from fedmeta.federation.server.accounting import Account, account
from fedmeta.federation.server.reporting import price_of
from fedmeta.privacy import BudgetError, Ledger

_NEW_BUDGET = {"epsilon": 10.0, "delta": 1e-4}


def with_ledger(config: Config, default: Path) -> Config:
    """Settle the ledger's path, so that the run can be resumed from anywhere."""
    if not config.charged:
        return config
    path = user_path(config.ledger.path) if config.ledger.path else default
    return replace(config, ledger=replace(config.ledger, path=str(path.absolute())))


def training_rounds(config: Config) -> int:
    return sum(len(stage.rounds) for stage in make_schedule(config))


def training_account(config: Config) -> Account:
    return account(config.dp, training_rounds(config), config.sampling_rate)


def runs_beside(ledger: Path) -> Path:
    """Return the folder of a ledger's released rounds. It also shows that there was a ledger."""
    real = ledger.resolve()
    return real.with_name(f"{real.name}.runs")


def require_budget(configs: Sequence[Config]) -> None:
    """Refuse runs that their ledgers cannot pay for, and spend nothing. Create missing ledgers."""
    by_ledger = defaultdict(list)
    for config in configs:
        if prices := _prices(config):
            by_ledger[Path(str(config.ledger.path))].append((config.ledger, prices))
    for path, runs in by_ledger.items():
        parts = zip(*(price for _, prices in runs for price in prices), strict=True)
        # To 12 digits, so that 0.1 + 0.2 fits a budget of 0.3.
        epsilon, delta = (float(f"{math.fsum(each):.12g}") for each in parts)
        who = "This run costs" if len(runs) == 1 else f"These {len(runs)} runs together cost"
        for settings, _ in runs:
            _require(path, settings, {"epsilon": epsilon, "delta": delta}, who)


def _prices(config: Config) -> list[tuple[float, float]]:
    training = training_account(config) if config.noised else None
    if config.charged:
        require("opendp", "privacy", "reporting=private" if config.reported else "dp=gaussian")
    prices = [price_of(config.reporting)] if config.reported else []
    if training and config.dp.secret:
        prices.append((training.epsilon, training.delta))
    return prices


def _require(path: Path, settings: LedgerConfig, price: dict[str, float], who: str) -> None:
    asked = {name: value for name in price if (value := getattr(settings, name)) is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.creating")):
        if not os.path.lexists(path):
            _create(path, _NEW_BUDGET | asked, price, who)
    ledger = Ledger(path)
    runs_beside(path).mkdir(mode=0o700, exist_ok=True)
    for name, value in asked.items():
        if value != (budget := getattr(ledger.balance(), f"total_{name}")):
            raise ConfigError(
                f"ledger.{name}={value:g}, but the ledger {path} has a budget of {budget:g}, which "
                f"no run can change. Set ledger.{name}=null to keep to it."
            )
    try:
        ledger.require(**price)
    except BudgetError as error:
        raise BudgetError(
            f"{who} too much. {error} Lower dp.epsilon or reporting.epsilon. If the clients are "
            "only simulated, start another ledger with ledger.path=FILE."
        ) from error


def _create(path: Path, budget: dict[str, float], price: dict[str, float], who: str) -> None:
    if (trace := runs_beside(path)).exists():
        raise ConfigError(
            f"The ledger {path} is missing, and a new one would reset its budget. If it has moved, "
            f"name it with ledger.path=FILE. To start afresh on purpose, delete {trace} too."
        )
    for name, cost in price.items():
        if cost > budget[name]:  # checked first, since a ledger's budget is for good
            raise BudgetError(
                f"{who} {name} = {cost:g}, and the federation's new ledger would have "
                f"{budget[name]:g}. Give it a larger budget with ledger.{name}=, or lower the cost."
            )
    Ledger.create(path, **budget)
