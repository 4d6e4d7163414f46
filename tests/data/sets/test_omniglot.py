import hashlib
import io
import shutil
import socket
import zipfile

import numpy as np
import pytest
from PIL import Image

from fedmeta.config.sections import DataConfig
from fedmeta.core.errors import DataError, DataUnavailableError
from fedmeta.core.progress import Progress
from fedmeta.data.download import download
from fedmeta.data.sets import omniglot
from fedmeta.data.sets.base import DATA_SETS

PARTS = {"images_background": ["Latin/character01", "Latin/character02"]}
PARTS["images_evaluation"] = ["Old_(Script)/character01"]
DRAWING = "images_background/Latin/character02/0001_07.png"


def scan(row, size=105):
    """A white sheet with one thick black line."""
    sheet = np.ones((size, size), bool)
    sheet[row : row + 15] = False
    Image.fromarray(sheet).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMETA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def zips(tmp_path, monkeypatch, cache):
    """A three-character Omniglot."""
    monkeypatch.setattr(omniglot, "CHARACTERS", 3)
    (folder := tmp_path / "zips").mkdir()
    for part, characters in PARTS.items():
        with zipfile.ZipFile(folder / f"{part}.zip", "w") as archive:
            for character in characters:
                for n in range(20):
                    archive.writestr(f"{part}/{character}/0001_{n + 1:02}.png", scan(4 * n))
    return folder


@pytest.fixture
def unpacked(zips, tmp_path):
    for archive in zips.iterdir():
        shutil.unpack_archive(archive, tmp_path / "unpacked")
    return tmp_path / "unpacked"


@pytest.fixture
def server(zips, monkeypatch, served):
    monkeypatch.setattr(omniglot, "URL", f"{served}/{zips.name}")
    sums = {
        path.stem: hashlib.md5(path.read_bytes()).hexdigest() for path in sorted(zips.iterdir())
    }
    monkeypatch.setattr(omniglot, "MD5", sums)


def load(root, name="omniglot", **settings):
    data = DataConfig(name=name, root=root and str(root), **settings)
    return DATA_SETS.build(data).load(data, Progress())[0]


def test_ink_is_bright_and_drawings_keep_their_order(zips):
    images = load(zips)
    assert images.characters == [*PARTS["images_background"], *PARTS["images_evaluation"]]
    assert images.images.shape == (3, 20, 28, 28)
    rows = images.images[1, :, :, 14].astype(float)
    centres = (rows * (np.arange(28) + 0.5)).sum(axis=1) / rows.sum(axis=1)
    np.testing.assert_allclose(centres, (4 * np.arange(20) + 7.5) * 28 / 105, atol=0.1)


def test_another_size_is_scaled_from_the_scans(zips):
    whole = load(zips, image_size=105)
    assert np.array_equal(whole.images[1][3], 255 * ~np.asarray(Image.open(io.BytesIO(scan(12)))))
    colour = load(zips, channels=3)
    assert not colour.drawings
    assert np.array_equal(np.stack(colour.images)[..., 1], 255 - load(zips).images)


def test_every_way_of_keeping_a_copy_gives_the_same_array(zips, unpacked, tmp_path, monkeypatch):
    expected = load(zips).sha256
    for litter in [
        "images_background/.DS_Store",
        "images_background/Latin/character01/._0001_01.png",
        "images_background/Latin/character01/Thumbs.db",
        "images_background/__MACOSX/Latin/character01/._0001_01.png",
    ]:
        (unpacked / litter).parent.mkdir(parents=True, exist_ok=True)
        (unpacked / litter).write_bytes(b"\0")
    for part in PARTS:
        shutil.copytree(unpacked / part, tmp_path / "merged", dirs_exist_ok=True)
        shutil.copytree(unpacked / part, tmp_path / "twice" / part / part)
    (unpacked / "images_background/.dangling").symlink_to("nowhere")
    shutil.copytree(zips, tmp_path / "torchvision" / "omniglot-py")
    for name in ("unpacked", "merged", "twice", "torchvision", "zips/images_background.zip"):
        assert load(tmp_path / name).sha256 == expected, name
    shutil.copytree(zips, tmp_path / "shared" / "omniglot")
    monkeypatch.setenv("FEDMETA_DATA", str(tmp_path / "shared"))
    assert load(None).sha256 == expected


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda root: (root / DRAWING).write_bytes(b"text"), "0001_07.png: it is not an image"),
        (lambda root: (root / DRAWING).write_bytes(scan(0)[:60]), "0001_07.png"),
        (lambda root: (root / DRAWING).write_bytes(scan(0, 50)), "0001_07.png: its size"),
        (lambda root: (root / DRAWING).unlink(), "Latin/character02 has 19 drawings"),
        (lambda root: shutil.rmtree((root / DRAWING).parent), "Found 2 characters"),
        (lambda root: shutil.rmtree(root / "images_evaluation"), "evaluation.zip is missing"),
        (shutil.rmtree, "No Omniglot in"),
    ],
)
def test_a_broken_copy_is_refused_even_by_auto_and_after_caching(unpacked, damage, cause):
    load(unpacked)
    damage(unpacked)
    with pytest.raises(DataError, match=cause):
        load(unpacked, "auto")


def test_a_cut_zip_is_named(zips):
    path = zips / "images_evaluation.zip"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(DataError, match=r"images_evaluation\.zip is damaged"):
        load(zips)


@pytest.mark.parametrize(
    ("offset", "value", "cause"), [(8, 1, "encrypted"), (10, 9, "compression")]
)
def test_a_zip_that_python_cannot_unpack_is_named(zips, offset, value, cause):
    path = zips / "images_evaluation.zip"
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + offset] = value
    path.write_bytes(content)
    with pytest.raises(DataError, match=f"images_evaluation.zip.*{cause}"):
        load(zips)


def test_a_damaged_cache_is_rebuilt(zips, cache):
    expected = load(zips).sha256
    (path,) = cache.glob("data/*")
    for damaged in (path.read_bytes()[:-9] + b"123456789", b"short"):
        path.write_bytes(damaged)
        assert load(zips).sha256 == expected


def test_it_is_downloaded_once(server, zips):
    expected = load(zips).sha256
    assert load(None).sha256 == expected
    shutil.rmtree(zips)
    assert load(None).sha256 == expected


def test_a_wrong_checksum_leaves_nothing(server, zips, cache, content_of):
    (zips / "images_background.zip").write_bytes(b"<html>Sign in to this network</html>")
    with pytest.raises(DataUnavailableError, match="MD5"):
        load(None)
    assert content_of(cache) == {}


def test_a_redirect_is_followed_and_a_refusal_is_named(served, tmp_path):
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved" / "index.html").write_bytes(b"abc")
    got = download(f"{served}/moved", hashlib.md5(b"abc").hexdigest(), Progress())
    assert got.read_bytes() == b"abc"
    with pytest.raises(DataUnavailableError, match="the server answers 404"):
        download(f"{served}/absent", "", Progress())


def test_a_silent_server_times_out(cache, content_of, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/a.zip"
        with pytest.raises(DataUnavailableError, match="timed out"):
            download(url, "", Progress(), timeout=0.1)
    assert content_of(cache) == {}


def test_only_auto_falls_back_and_it_says_so(caplog):
    assert load(None, "auto").name == "glyphs"
    assert "glyphs, not Omniglot" in caplog.text
    with pytest.raises(DataUnavailableError, match=r"data\.root"):
        load(None)


@pytest.mark.slow
def test_the_real_omniglot(real_data):
    images = load(real_data)
    assert images.images.shape == (1623, 20, 28, 28)
    assert len({name.split("/")[0] for name in images.characters}) == 50
    assert {omniglot.TARGET, *omniglot.BACKDOOR} <= set(images.characters)
    assert 0.05 < images.images.mean() / 255 < 0.12
