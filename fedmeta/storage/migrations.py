"""Reading a run folder's older formats. Files are upgraded in memory, and never rewritten.

A stored command stays as it was typed, for the version that ran it.
"""

from statistics import NormalDist

from fedmeta.core.files import Json

# The defaults of `eval.sanitize` in format 2. Today's sanitizer has others, which null chooses.
_FORMAT_2_DEFAULTS = {"steps": 1000, "trust": 0.5, "scale": 25.0}
_USERS_IMAGES = ("folder", "custom", "mini_imagenet", "cifar100")


def upgraded(content: Json) -> Json:
    """Return the content of any of a run folder's JSON files in the current format."""
    if content["format"] == 1:
        content = _from_format_1(content)
    if content["format"] == 2:
        content = _from_format_2(content)
    if content["format"] == 3:
        content = _from_format_3(content)
    if config := content.get("config"):
        removed = _take_removed_settings(config) | _take_earlier_rules(config["data"])
        config["removed"] = config.get("removed", {}) | removed
    return content


def upgraded_line(line: Json) -> Json:
    """A line of metrics once told of a screened update only by the reason for its rejection."""
    reasons = line["rejected"].items()
    screened = [int(client) for client, why in reasons if why.startswith("its update's norm")]
    return {"screened": screened} | line if screened else line


def _from_format_1(content: Json) -> Json:
    """What format 1 calls `sanitize` is the adapter `noisy_shifted`, with its own settings."""
    if "config" in content:
        settings = content["config"]["eval"]
        if "sanitize" in settings:
            settings["noisy_shifted"] = settings.pop("sanitize")
    return _renamed(content, {"sanitize": "noisy_shifted"}) | {"format": 2}


def _from_format_2(content: Json) -> Json:
    """What format 2 calls `sanitize` and `local_only` is the recipe that distils attention."""
    if "config" in content:
        settings = content["config"]["eval"].get("sanitize", {})
        settings |= {k: None for k, value in _FORMAT_2_DEFAULTS.items() if settings.get(k) == value}
    names = {"sanitize": "attention_distil", "local_only": "attention_alone"}
    return _renamed(content, names) | {"format": 3}


def _from_format_3(content: Json) -> Json:
    """Format 4 adds files and keys. ALIE's default shift was larger, so a run keeps its own."""
    config = content.get("config", {})
    if config and "sanitize" in config["eval"]["adapters"] and not content.get("deployment"):
        config["eval"]["sanitize"]["warp_teacher"] = True  # it was not yet a setting
    attack = config.get("attack", {})
    if attack.get("name") == "alie" and attack["z"] is None:
        clients, hostile = (
            config["federation"]["clients"],
            attack["per_round"] or attack["attackers"],
        )
        present = clients if attack["stay"] else clients - attack["attackers"] + hostile
        size = min(config["federation"]["per_round"] or clients, present)
        attack["z"] = NormalDist().inv_cdf(max(1 - max(size // 2 + 1 - hostile, 1) / size, 0.5))
    return content | {"format": 4}


def _take_removed_settings(config: Json) -> Json:
    """Remove the settings that fedmeta no longer has, and return those that had an effect."""
    attack, sanitizer = config["attack"], config["eval"].get("sanitize", {})
    removed: Json = {}
    if sanitizer.get("steps", 0) is None:  # which meant the default
        del sanitizer["steps"]
    adaptive, skew_whiten = attack.pop("adaptive", {}), attack.pop("skew_whiten", 0)
    if attack["name"] == "adaptive":
        removed |= {f"attack.adaptive.{key}": value for key, value in adaptive.items()}
    if attack["name"] == "skew" and skew_whiten:
        removed["attack.skew_whiten"] = skew_whiten
    for key in ("whiten", "warp_teacher"):
        if (value := sanitizer.pop(key, None)) and "sanitize" in config["eval"]["adapters"]:
            removed[f"eval.sanitize.{key}"] = value
    return removed


def _take_earlier_rules(data: Json) -> Json:
    """Say how a run's images were read. `experiment/stored_data.py` checks what follows from it."""
    is_users = data["name"] in _USERS_IMAGES
    is_of_0_1 = "isolated" not in data
    kept_all_copies = data.pop("earlier_rules", is_users and is_of_0_1)
    if data.pop("earlier_sha256", is_users and is_of_0_1) or (is_users and kept_all_copies):
        data["keep_near_copies"] = True
    return {"data.earlier_rules": True} if is_users and kept_all_copies else {}


def _renamed(content: Json, names: dict[str, str]) -> Json:
    """Rename adapters wherever they are chosen or measured."""

    def renamed(name: str) -> str:
        return names.get(name, name)

    if config := content.get("config"):
        for section, key in (("defense", "name"), ("algorithm", "adapter")):
            if key in config.get(section, {}):
                config[section][key] = renamed(config[section][key])
        config["eval"]["adapters"] = list(map(renamed, config["eval"]["adapters"]))
    for row in content.get("results", []):
        row["adapter"] = renamed(row["adapter"])
    return content
