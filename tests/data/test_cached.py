import os

import numpy as np
import pytest
from PIL import Image

from fedmeta.data.imageset import ImageSet, cached


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMETA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.slow
def test_a_change_to_any_byte_of_a_cached_set_is_harmless(cache):
    classes = list(np.arange(36, dtype=np.uint8).reshape(2, 2, 3, 3))
    made = ImageSet("folder", ["a", "b"], classes, drawings=False, test=["b"])
    cached("set", lambda: made, "stamp")
    (path,) = cache.glob("data/*")
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        os.utime(path, ns=(place, place))
        found = cached("set", lambda: made, "stamp")
        assert (found.name, found.drawings, found.sha256) == ("folder", False, made.sha256)


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(tmp_path, prepare, write_classes, photo):
    root = write_classes(tmp_path / "set", [f"c{n}" for n in range(9)])
    photo("first").save(path := root / "c0" / "0.bmp")
    before, settings = path.stat(), ("data=folder", f"data.root={root}")
    prepare(*settings)
    photo("second").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(prepare(*settings)[1].images[0][0], Image.open(path))
