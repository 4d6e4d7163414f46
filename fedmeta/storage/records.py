"""A run folder's JSON: each file, and each line of metrics, carries a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from fedmeta.core.errors import FedmetaError, RunError
from fedmeta.core.files import Json, write_atomically
from fedmeta.storage.migrations import upgraded, upgraded_line

FORMAT = 5

_CHECKSUM = "checksum"
_FIRST_WITH_CHECKSUMS = 5


def write_record(path: Path, content: Json) -> None:
    write_atomically(path, json.dumps(_sealed({"format": FORMAT, **content}), indent=2) + "\n")


def read_record(path: Path, *keys: str) -> Json:
    """Return a file's content in the current format. It must have these `keys`."""
    with reading(path):
        content: Json = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise ValueError(f"it has format {content['format']}, which needs a newer fedmeta")
        if missing := [key for key in keys if key not in content]:
            raise KeyError(missing[0])
        return upgraded(content)


def is_whole(path: Path) -> bool:
    """Tell whether a file is as fedmeta wrote it, as far as its format can show that."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        content = json.loads(path.read_bytes())
        is_unchecked = content["format"] < _FIRST_WITH_CHECKSUMS and _CHECKSUM not in content
        return is_unchecked or _matches(content)
    return False


def as_line(content: Json) -> str:
    return json.dumps(_sealed(content)) + "\n"


def whole_lines(path: Path) -> list[Json]:
    """Return the lines of metrics that are not damaged, one for each round and in order."""
    by_round = {}
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            line = json.loads(text)
            is_sound = _CHECKSUM not in line or _matches(line)
            if is_sound and {"stage", "rejected"} <= line.keys():
                by_round[int(line["round"])] = upgraded_line(without_checksum(line))
    return [by_round[number] for number in sorted(by_round)]


def without_checksum(content: Json) -> Json:
    return {key: value for key, value in content.items() if key != _CHECKSUM}


def _matches(content: Json) -> bool:
    return bool(content[_CHECKSUM] == _sealed(content)[_CHECKSUM])


def _sealed(content: Json) -> Json:
    # As it will be read back, where every key is text.
    plain: Json = json.loads(json.dumps(without_checksum(content)))
    digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode())
    return plain | {_CHECKSUM: digest.hexdigest()[:16]}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever is wrong with a file's content into an error that names the file."""
    try:
        yield
    except KeyError as error:
        raise RunError(f"Cannot read {path}: it lacks {error}.") from error
    except FedmetaError:
        raise
    except (FileNotFoundError, IndexError, SafetensorError, TypeError, ValueError) as error:
        raise RunError(f"Cannot read {path}: {error}.") from error
