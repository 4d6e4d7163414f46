"""Fetching one file, whole and verified or not at all."""

import hashlib
from pathlib import Path

from fedmeta.core.errors import DataUnavailableError
from fedmeta.core.files import atomic_file
from fedmeta.core.progress import Progress

_LARGEST = 256 * 2**20


def download(url: str, md5: str, path: Path, progress: Progress, timeout: float = 15) -> None:
    """Save `url` as `path`. `timeout` is the longest silence, in seconds, that is waited out."""
    import httpx  # It brings its own certificates, which some builds of Python lack.

    digest, size = hashlib.md5(usedforsecurity=False), 0
    as_stored = {"Accept-Encoding": "identity"}
    request = httpx.stream("GET", url, headers=as_stored, timeout=timeout, follow_redirects=True)
    try:
        with request as response, atomic_file(path) as file:
            if not response.is_success:
                raise OSError(f"the server answers {response.status_code} {response.reason_phrase}")
            expected = int(response.headers.get("Content-Length", 0))
            with progress.task(f"Download {path.name}", expected) as advance:
                for chunk in response.iter_raw():
                    file.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
                    if (size := size + len(chunk)) > _LARGEST:
                        break
            if digest.hexdigest() != md5:
                raise OSError(f"its MD5 checksum is {digest.hexdigest()}, not {md5}")
    except (OSError, httpx.HTTPError) as error:
        reason = str(error).rstrip(".")
        raise DataUnavailableError(f"Could not download {url}: {reason}.") from error
