"""Colour of more than 8 bits. The files are written here, without the library that reads them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fedmeta.core.errors import DataError
from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.core.progress import Progress
from fedmeta.data.folders import read_classes
from fedmeta.data.forms import Form
from fedmeta.data.sets.custom import CustomData

COLOURS = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3)) // [[[[1]]], [[[8]]]]


def png(values, size=None):
    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    kind = {2: 4, 3: 2, 4: 6}[values.shape[2]]
    head = struct.pack(">IIBBBBB", *(size or values.shape[1::-1]), 16, kind, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def ppm(values):
    return b"P6 %d %d 65535\n" % values.shape[1::-1] + values.astype(">u2").tobytes()


def tif(values, dtype="<u2", orientation=1):
    data, (rows, columns, channels) = values.astype(dtype).tobytes(), values.shape
    tags = {256: columns, 257: rows, 258: 8 * np.dtype(dtype).itemsize, 259: 1}
    tags |= {262: 2 if channels > 2 else 1, 273: 8, 274: orientation, 277: channels, 278: rows}
    tags |= {279: len(data)} | ({} if channels == 3 else {338: 2}) | {339: 3 if "f" in dtype else 1}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + len(data))
    return head + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def read(folder, suffix, files):
    (folder / "a").mkdir()
    for number, content in enumerate(files):
        (folder / "a" / f"{number}.{suffix}").write_bytes(content)
    return read_classes(folder, (16, 16, 3), Progress())["a"]


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize("save", [png, tif, ppm])
def test_a_bright_and_a_dim_image_keep_their_colours_on_one_scale(tmp_path, save, white):
    files = map(save, np.rint(COLOURS * white / 255))
    assert np.array_equal(read(tmp_path, save.__name__, files), COLOURS)


def test_float_colours_are_read_and_turned_upright(tmp_path):
    files = [tif(np.rot90(each) / 255, "<f4", orientation=6) for each in COLOURS]
    assert np.array_equal(read(tmp_path, "tif", files), COLOURS)


@pytest.mark.parametrize("opaque", [4095, 65535])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("save", [png, tif])
def test_opacity_has_no_say_in_the_scale(tmp_path, save, channels, opaque):
    colours, alpha = COLOURS[0, ..., :channels], np.ones((16, 16, 1))
    alpha[:4], alpha[4:8] = 0, 0.4
    values = np.rint(np.concatenate([colours * 4095 / 255, opaque * alpha], axis=2))
    (image,) = read(tmp_path, save.__name__, [save(values)])
    assert np.abs(image - (alpha * colours + (1 - alpha) * 255)).max() <= 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("png", png(COLOURS[0])[:200], "Cannot read"),
        ("png", png(COLOURS[0], (9000, 9000)), "over 64,000,000 pixels"),
        ("tif", b"II*\0 and nothing more", "Cannot read"),
        ("ppm", ppm(COLOURS[0])[:200], "Cannot read"),
    ],
    ids=["cut png", "huge", "no tiff", "cut ppm"],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=cause) as raised:
        read(tmp_path, name, [content])
    assert f"0.{name}" in str(raised.value)


def test_a_picture_that_a_users_code_has_opened_is_read_in_full(tmp_path):
    (tmp_path / "0.png").write_bytes(png(np.rint(COLOURS[0] * 4095 / 255)))
    assert np.max(Image.open(tmp_path / "0.png")) == 15
    (tmp_path / "own.py").write_text(
        "from PIL import Image\nfrom fedmeta.extend import DataSet\nclass Own(DataSet):\n"
        f"    def classes(self): return {{'a': [Image.open({str(tmp_path / '0.png')!r})]}}"
    )
    plugin = Plugin.find("data", PluginConfig(f"{tmp_path / 'own.py'}:Own"))
    assert np.array_equal(CustomData(plugin).classes(Form(16, 3, False))["a"], COLOURS[:1])
