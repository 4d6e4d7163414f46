import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data import decoding
from fedmeta.data.folders import list_classes, list_images
from fedmeta.data.pictures import read_drawing, read_mark


@pytest.fixture(scope="module")
def scan():
    picture = Image.new("L", (105, 105), 255)
    ImageDraw.Draw(picture).line([(20, 15), (30, 85), (80, 70), (60, 40)], fill=0, width=4)
    return picture


def on_transparent(scan, shade):
    return Image.merge("LA", [Image.new("L", scan.size, shade), ImageOps.invert(scan)]).convert(
        "RGBA"
    )


def turned_with_exif(scan, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scan.rotate(90).save(path, "PNG", exif=exif)


def dark_with_clear_margin(scan, path):
    opacity = ImageOps.expand(Image.new("L", (95, 95), 255), 5)
    Image.merge("LA", [ImageOps.invert(scan), opacity]).save(path, "PNG")


SAME = {
    "bilevel": lambda scan, path: scan.convert("1").save(path, "PNG"),
    "colour": lambda scan, path: scan.convert("RGB").save(path, "BMP"),
    "opaque alpha": lambda scan, path: scan.convert("RGBA").save(path, "PNG"),
    "cmyk": lambda scan, path: scan.convert("CMYK").save(path, "TIFF"),
    "palette": lambda scan, path: scan.convert("P").save(path, "GIF", transparency=255),
    "16 bits": lambda scan, path: Image.fromarray(np.uint16(scan) * 257).save(path, "PNG"),
    "float": lambda scan, path: Image.fromarray(np.float32(scan) / 255).save(path, "TIFF"),
    "white on black": lambda scan, path: ImageOps.invert(scan).save(path, "PNG"),
    "black on nothing": lambda scan, path: on_transparent(scan, 0).save(path, "PNG"),
    "white on nothing": lambda scan, path: on_transparent(scan, 255).save(path, "PNG"),
    "mask": lambda scan, path: scan.point(lambda shade: shade == 0).save(path, "PNG"),
    "dark with a clear margin": dark_with_clear_margin,
    "exif": turned_with_exif,
    "narrow": lambda scan, path: scan.crop((10, 0, 95, 105)).save(path, "PNG"),
}
CLOSE = {
    "jpeg": lambda scan, path: scan.save(path, "JPEG"),
    "large": lambda scan, path: scan.resize((2100, 2100), 0).save(path, "PNG"),
    "dim": lambda scan, path: scan.point(lambda shade: shade * 110 // 255).save(path, "PNG"),
}


@pytest.mark.parametrize("way", SAME | CLOSE)
def test_a_picture_reads_as_omniglots_scan_does_however_it_was_saved(way, scan, tmp_path):
    (SAME | CLOSE)[way](scan, tmp_path / "saved.png")
    expected = 255 - np.asarray(scan.resize((28, 28), Image.Resampling.LANCZOS), int)
    assert np.abs(read_drawing(tmp_path / "saved.png") - expected).max() <= (way in CLOSE) * 12


@pytest.mark.parametrize("way", ["pencil", "thin pen", "uneven light"])
def test_faint_or_badly_lit_ink_reads_as_the_same_strong_shape(way, scan, tmp_path):
    ink = 1 - np.asarray(scan.resize((840, 840), 0)) / 255
    ink = ndimage.binary_erosion(ink, iterations=13) if way == "thin pen" else ink
    noise = np.random.default_rng(0).normal(0, 2, ink.shape)
    pixels = {
        "pencil": 220 - 40 * ink + noise,
        "thin pen": 255 - 255 * ink,
        "uneven light": np.linspace(130, 240, 840) * (1 - 0.8 * ink) + noise,
    }[way]
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "saved.png")
    read = read_drawing(tmp_path / "saved.png")
    expected = ink.reshape(28, 30, 28, 30).mean(axis=(1, 3))
    assert read.max() > 150
    assert np.corrcoef(read.ravel(), expected.ravel())[0, 1] > 0.9


def test_a_mark_keeps_its_strength_and_may_lie_on_the_edge(tmp_path):
    frame = ImageOps.expand(Image.new("L", (26, 26), 255), 1, fill=215)
    frame.save(tmp_path / "frame.png")
    on_transparent(frame, 0).save(tmp_path / "clear.png")
    for name in ("frame.png", "clear.png"):
        assert np.array_equal(
            read_mark(tmp_path / name), np.pad(np.zeros((26, 26)), 1, constant_values=40)
        )


@pytest.mark.parametrize("shade", [0, 128, 255])
def test_plain_paper_is_blank(shade, tmp_path):
    Image.new("L", (30, 20), shade).save(tmp_path / "plain.png")
    assert not read_drawing(tmp_path / "plain.png").any()


def test_a_file_that_cannot_be_read_is_named(scan, tmp_path, monkeypatch):
    scan.save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:150])
    (tmp_path / "text.png").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    Image.new("L", (1000, 2)).save(tmp_path / "strip.png")
    for name, cause in [
        ("cut", "truncated"),
        ("text", "not an image"),
        ("strip", "as long"),
        ("gone", "No such"),
    ]:
        with pytest.raises(DataError, match=f"{name}.png.*{cause}"):
            read_drawing(tmp_path / f"{name}.png")
    monkeypatch.setattr(decoding, "MOST_PIXELS", 10_000)
    with pytest.raises(DataError, match="over 10,000 pixels"):
        read_drawing(tmp_path / "good.png")


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_classes_are_folders_and_litter_is_ignored(tmp_path, caplog):
    make(tmp_path, "b/2.PNG", "b/1.jpeg", "e\u0301/1.png", "Greek/alpha/1.png", "README.txt")
    make(tmp_path, "b/._1.png", ".DS_Store", "__MACOSX/b/1.png", "b/Thumbs.db", ".git/x.png")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    classes = list_classes(tmp_path, 10, Progress())
    found = {name: [path.name for path in paths] for name, paths in classes.items()}
    assert found == {"Greek/alpha": ["1.png"], "b": ["1.jpeg", "2.PNG"], "\xe9": ["1.png"]}
    assert caplog.messages[0].endswith("README.txt.")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/1.png", "2.png"], "2.png has no label"),
        (["a/1.png", "b/1.heic"], "b has no images"),
        (["a/1.png", "a/more/2.png"], "inside the class a"),
        (["a/notes.txt"], "holds no images"),
        ([f"a/{n}.png" for n in range(4)], "more than 3 files"),
    ],
)
def test_a_folder_that_cannot_be_used_is_explained(tmp_path, names, cause):
    make(tmp_path, *names)
    with pytest.raises(DataError, match=cause):
        list_classes(tmp_path, 3, Progress())
    with pytest.raises(DataError, match="does not exist"):
        list_images(tmp_path / "absent", 3, Progress())
