"""Finding runs, and reading from each what a comparison needs."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmeta.config.compose import restore
from fedmeta.config.schema import Config
from fedmeta.errors import FedmetaError, RunError, printable
from fedmeta.files import Json
from fedmeta.plugins import KINDS
from fedmeta.reports.comparing.survival import Survival, survival
from fedmeta.reports.names import is_hostile, is_untargeted, name_of
from fedmeta.reports.rounds import lines_by_case, rejections
from fedmeta.reports.verdict import by_setting
from fedmeta.result import Result
from fedmeta.storage.fingerprint import outcome
from fedmeta.storage.folder import MEASURES, Manifest, RunFolder

SHARES = (*MEASURES, "benign_rejected", "attackers_rejected")
# These choose which rows a summary has, and change none of them.
_ROWS_ONLY = ("eval.adapters", "eval.models", "eval.cases", "eval.traces.")


@dataclass(frozen=True)
class Observation:
    """One run, in one case and with one number of shots."""

    run: Result
    config: Config
    settings: Json  # all that decides the figures, but for the seed
    row: Json  # the summary's row by which the run is judged
    shares: dict[str, float | None]  # by the names in `SHARES`
    curve: dict[int, Json]  # the measured rounds; none where they are not of this row's adapter
    planted: bool | None  # None: survival does not apply
    survival: Survival | None


def runs_in(path: Path) -> list[Path]:
    """Return a run's folder itself, or the runs directly inside a folder, numbers in order."""
    if RunFolder(path).started:
        return [path]
    inside = [each for each in path.iterdir() if RunFolder(each).started] if path.is_dir() else []
    return sorted(inside, key=lambda p: (int(p.name) if p.name.isdecimal() else -1, p.name))


def observe(paths: Sequence[Path]) -> tuple[list[Observation], dict[Path, str]]:
    """Return what the runs show, and why each of the others is left out."""
    found: dict[str, Observation] = {}
    left_out = {}
    for path in paths:
        try:
            seen = {_identity(each): each for each in _read(RunFolder(path))}
        except FedmetaError as error:
            left_out[path] = str(error)
        except (KeyError, TypeError) as error:
            left_out[path] = f"Its results are damaged: {error!r}."
        else:
            if seen.keys() <= found.keys():  # a copy is no second seed
                first = found[next(iter(seen))].run.folder
                left_out[path] = f"It repeats {first}, with the same settings and seed."
            found |= {key: each for key, each in seen.items() if key not in found}
    return list(found.values()), left_out


def _identity(each: Observation) -> str:
    return json.dumps([each.config.seed, each.settings], sort_keys=True)


def _read(folder: RunFolder) -> Iterator[Observation]:
    manifest = folder.manifest()
    if manifest.deployment:
        raise RunError("It is a deployment's run, whose server measures nothing.")
    if not folder.finished:
        why = folder.failure.read_text(errors="replace") if folder.failure.exists() else None
        raise RunError(f"It failed: {printable(why)}" if why else "It is not finished.")
    config, run = restore(manifest.config), Result(folder.path, folder.summary())
    by_case, settings = lines_by_case(folder, config), _settings(config, manifest)
    judged = "poisoned" if config.attacked else "clean", config.adapter
    for (case, shots), rows in by_setting(run.results).items():
        row = next((row for row in rows if (row["model"], row["adapter"]) == judged), None)
        if row is None:
            raise RunError(f"It did not measure the {judged[0]} model under {judged[1]}.")
        lines = by_case.get(case, [])
        benign, hostile = rejections(config, lines or by_case[config.attack.case])
        shares = {key: row[key] for key in MEASURES}
        shares |= {"benign_rejected": benign.share, "attackers_rejected": hostile.share}
        # Curves are measured in training, with its shots and the algorithm's adapter.
        alike = (shots, row["adapter"]) == (config.task.shots, config.algorithm.adapter)
        measured = [line for line in lines if "accuracy" in line]
        curve = {line["round"]: line for line in measured if alike and not manifest.evaluation}
        of_row = settings | {"attack.case": case, "eval.shots": shots}
        yield Observation(run, config, of_row, row, shares, curve, *_survival(config, curve))


def _settings(config: Config, manifest: Manifest) -> Json:
    """Name each group's option by the key that chooses it: `attack`, not `attack.name`."""
    settings = {}
    for key, value in outcome(config, manifest.dataset_sha256, manifest.trigger).items():
        group = key.removesuffix(".name") if key.count(".") == 1 else key
        if key != "seed" and not key.startswith(_ROWS_ONLY):
            settings["experiment" if key == "preset" else group] = value
    return settings | {kind: name_of(config, kind) for kind in KINDS}


def _survival(config: Config, curve: dict[int, Json]) -> tuple[bool | None, Survival | None]:
    if not (curve and config.recover.rounds and is_hostile(config)) or is_untargeted(config):
        return None, None
    success = {number: line["backdoor_heldout"] for number, line in curve.items()}
    clean = config.pretrain.rounds
    rounds = survival(success, clean + config.attack_schedule[-1], success[clean])
    return rounds is not None, rounds
