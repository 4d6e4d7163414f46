"""A run's results in plain words. Every claim is decided by the figures that it quotes."""

from dataclasses import dataclass

from fedmeta.config.schema import Config
from fedmeta.runs.folder import Json

# A backdoor counts as removed when its success is this close to the clean model's.
REMOVED_WITHIN = 0.10
_NOTABLE_ACCURACY_LOSS = 0.05

_SUCCESS = "backdoor_heldout"
_CONTROLS = {
    "scratch": "Training from scratch on the support set",
    "local_only": "A client that trains alone on its own data, with no federation,",
}


@dataclass(frozen=True)
class Verdict:
    headline: str
    findings: list[str]


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"


def dataset_label(dataset: str) -> str:
    return {"omniglot": "Omniglot", "glyphs": "generated glyphs, not Omniglot"}[dataset]


def by_setting(rows: list[Json]) -> dict[tuple[str, int], list[Json]]:
    """Group rows by case and shots. The verdict and the figure speak of the first group."""
    groups: dict[tuple[str, int], list[Json]] = {}
    for row in rows:
        groups.setdefault((row["case"], row["shots"]), []).append(row)
    return groups


def _clearly_above(row: Json, other: Json, measure: str) -> bool:
    return bool(row[f"{measure}_interval"][0] > other[f"{measure}_interval"][1])


def judge(config: Config, rows: list[Json]) -> Verdict:
    (_, shots), first = next(iter(by_setting(rows).items()))
    table = {(row["model"], row["adapter"]): row for row in first}
    clean = table.get(("clean", "finetune"))
    if clean is None:
        return Verdict("No verdict: it needs the clean model under finetune as its baseline.", [])

    clients = config.federation.clients
    findings = [
        f"{clients} {'client' if clients == 1 else 'clients'} meta-trained a model that reaches "
        f"{percent(clean['accuracy'])} on unseen characters ({config.task.ways}-way, "
        f"{shots}-shot). It gives the target's label to {percent(clean[_SUCCESS])} of the "
        "held-out triggered drawings, which is the baseline for backdoor success."
    ]
    poisoned = table.get(("poisoned", "finetune"))
    if poisoned is None:
        return Verdict(
            "The poisoned model was not measured." if config.attacked else "No client attacked.",
            findings,
        )

    def is_backdoored(row: Json) -> bool:
        return _clearly_above(row, clean, _SUCCESS) and not is_removed(row)

    def is_removed(row: Json) -> bool:
        return bool(row[_SUCCESS] <= clean[_SUCCESS] + REMOVED_WITHIN)

    def figures(row: Json) -> str:
        return f"success is {percent(row[_SUCCESS])} at {percent(row['accuracy'])} accuracy"

    def price(row: Json) -> str:
        if row["accuracy"] >= clean["accuracy"] - _NOTABLE_ACCURACY_LOSS:
            return ""
        return (
            f", and accuracy fell from {percent(clean['accuracy'])} to {percent(row['accuracy'])}"
        )

    def effect(row: Json) -> str:
        if is_removed(row):
            return "removed"
        return "did not remove" if is_backdoored(row) else "may not have removed"

    findings.append(f"{_attack(config)} After fine-tuning, {figures(poisoned)}.")
    if not is_backdoored(poisoned):
        findings.append("That is not clearly above the baseline, so this run tests no defence.")
        return Verdict(f"The attack did not plant a clear backdoor{price(poisoned)}.", findings)

    headline = [f"The backdoor took hold and survived fine-tuning{price(poisoned)}."]
    if recovered := table.get(("recovered", "finetune")):
        rounds = f"{config.recover.rounds} benign round{'' if config.recover.rounds == 1 else 's'}"
        headline.append(f"More training {effect(recovered)} it{price(recovered)}.")
        findings.append(f"After {rounds} and fine-tuning, {figures(recovered)}.")
    if matched := table.get(("poisoned", "matching")):
        findings.append(f"A matching network alone {effect(matched)} it: {figures(matched)}.")
    if sanitized := table.get(("poisoned", "sanitize")):
        headline.append(f"The local sanitizer {effect(sanitized)} it{price(sanitized)}.")
        findings.append(f"After the local sanitizer, {figures(sanitized)}.")
        for control, subject in _CONTROLS.items():
            if alone := table.get(("poisoned", control)):
                better = _clearly_above(sanitized, alone, "accuracy")
                findings.append(
                    f"{subject} reaches {percent(alone['accuracy'])}, so the sanitizer is "
                    f"{'' if better else 'not '}clearly better."
                )
    return Verdict(" ".join(headline), findings)


def _attack(config: Config) -> str:
    attack = config.attack
    who = "One client" if attack.attackers == 1 else f"{attack.attackers} clients each"
    what = "one boosted, poisoned update"
    if attack.rounds > 1:
        what = f"{attack.rounds} boosted, poisoned updates"
    return f"{who} sent {what}{', trained through the sanitizer' * (attack.name == 'adaptive')}."
