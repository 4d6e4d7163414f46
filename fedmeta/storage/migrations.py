"""Reading a run folder's older formats. Files are upgraded in memory, and never rewritten."""

import re
import shlex

from fedmeta.files import Json


def upgraded(content: Json) -> Json:
    """Return the content of any of a run folder's JSON files in the current format."""
    return _from_format_1(content) if content["format"] == 1 else content


def _from_format_1(content: Json) -> Json:
    """What format 1 calls `sanitize` is the adapter `noisy_shifted`."""

    def renamed(name: str) -> str:
        return "noisy_shifted" if name == "sanitize" else name

    if "config" in content:
        settings = {renamed(key): value for key, value in content["config"]["eval"].items()}
        settings["adapters"] = [renamed(name) for name in settings["adapters"]]
        content["config"]["eval"] = settings
        # The last line of the command measures, and presets no longer list these adapters.
        command = re.sub(r"(?<=[.=\[,])sanitize\b", "noisy_shifted", content["command"])
        adapters = shlex.quote(f"eval.adapters=[{','.join(settings['adapters'])}]")
        content["command"] = command if adapters in command else f"{command} {adapters}"
    for row in content.get("results", []):
        row["adapter"] = renamed(row["adapter"])
    if "measured" in content:
        series = content["measured"].items()
        content["measured"] = {"/".join(map(renamed, key.split("/"))): v for key, v in series}
    return content | {"format": 2}
