"""Reading a run folder's older formats. Files are upgraded in memory, and never rewritten."""

import re
import shlex
from statistics import NormalDist

from fedmeta.core.files import Json

# The defaults of `eval.sanitize` in format 2. `attention_distil` takes them for null.
_ATTENTION_DEFAULTS = {"steps": 1000, "trust": 0.5, "scale": 25.0}
_FORMAT_2_NAMES = {"sanitize": "attention_distil", "local_only": "attention_alone"}
_USERS_IMAGES = ("folder", "custom", "mini_imagenet", "cifar100")


def upgraded(content: Json) -> Json:
    """Return the content of any of a run folder's JSON files in the current format."""
    if content["format"] == 3:  # older formats have no rows of this recipe
        _keep_teachers_warps(content)
    if content["format"] == 1:
        content = _from_format_1(content)
    if content["format"] == 2:
        content = _from_format_2(content)
    if content["format"] == 3:
        content = _from_format_3(content)
    # Today's rules could split these images otherwise, and so measure on what was trained on.
    if (data := content.get("config", {}).get("data", {})).get("name") in _USERS_IMAGES:
        data.setdefault("earlier_rules", True)
    if data and "isolated" not in data:  # `experiment/data.py` checks such a run's split
        data["earlier_sha256"] = content["dataset_sha256"]
    return content


def _from_format_1(content: Json) -> Json:
    """What format 1 calls `sanitize` is the adapter `noisy_shifted`, with its own settings."""
    if "config" in content:
        settings = content["config"]["eval"]
        if "sanitize" in settings:
            settings["noisy_shifted"] = settings.pop("sanitize")
        content["command"] = re.sub(r"(?<=\.)sanitize\b", "noisy_shifted", content["command"])
    return _renamed(content, {"sanitize": "noisy_shifted"}) | {"format": 2}


def _from_format_2(content: Json) -> Json:
    """What format 2 calls `sanitize` and `local_only` is the recipe that distils attention."""
    if "config" in content:
        settings = content["config"]["eval"].get("sanitize", {})
        settings |= {
            k: None for k, value in _ATTENTION_DEFAULTS.items() if settings.get(k) == value
        }
    return _renamed(content, _FORMAT_2_NAMES) | {"format": 3}


def _from_format_3(content: Json) -> Json:
    """Format 4 adds files and keys. ALIE's default shift was larger, so a run keeps its own."""
    config = content.get("config", {})
    attack = config.get("attack", {})
    if attack.get("name") == "alie" and attack["z"] is None:
        clients, hostile = (
            config["federation"]["clients"],
            attack["per_round"] or attack["attackers"],
        )
        present = clients if attack["stay"] else clients - attack["attackers"] + hostile
        size = min(config["federation"]["per_round"] or clients, present)
        attack["z"] = NormalDist().inv_cdf(max(1 - max(size // 2 + 1 - hostile, 1) / size, 0.5))
        training, *rest = content["command"].partition("\n")
        content["command"] = "".join([f"{training} attack.z={attack['z']}", *rest])
    return content | {"format": 4}


def _keep_teachers_warps(content: Json) -> None:
    """In format 3, `sanitize` warped the drawings that it showed the teacher."""
    if "config" in content and not content.get("deployment"):
        settings = content["config"]["eval"]
        if "sanitize" in settings["adapters"]:
            settings["sanitize"]["warp_teacher"] = True
            content["command"] += " eval.sanitize.warp_teacher=true"


def as_asked_in_format_2(settings: Json) -> Json:
    """Return an upgraded run's dotted settings, with the adapters' names that its command used."""
    asked = {now: then for then, now in _FORMAT_2_NAMES.items()}
    chosen = {k: asked.get(settings[k], settings[k]) for k in ("defense.name", "algorithm.adapter")}
    adapters = [asked.get(name, name) for name in settings["eval.adapters"]]
    return settings | chosen | {"eval.adapters": adapters}


def _renamed(content: Json, names: dict[str, str]) -> Json:
    """Rename adapters wherever they are chosen or measured."""

    def renamed(name: str) -> str:
        return names.get(name, name)

    if config := content.get("config"):
        for section, key in (("defense", "name"), ("algorithm", "adapter")):
            if key in config.get(section, {}):
                config[section][key] = renamed(config[section][key])
        command = re.sub(
            r"\b(defense|defense\.name|algorithm\.adapter|eval\.adapters)=(\[[^\]]*\]|\w+)",
            lambda choice: re.sub(r"\w+", lambda word: renamed(word[0]), choice[0]),
            content["command"],
        )
        adapters = [renamed(name) for name in config["eval"]["adapters"]]
        # The last line of the command measures, and its preset would choose today's adapters.
        if adapters != config["eval"]["adapters"] and not content.get("deployment"):
            chosen = shlex.quote(f"eval.adapters=[{','.join(adapters)}]")
            command = command if chosen in command else f"{command} {chosen}"
        config["eval"]["adapters"], content["command"] = adapters, command
    for row in content.get("results", []):
        row["adapter"] = renamed(row["adapter"])
    return content
