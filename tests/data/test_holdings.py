from pathlib import Path

import numpy as np
from PIL import Image

from fedmeta.core.progress import Progress
from fedmeta.deployment.holdings import load_holdings
from fedmeta.deployment.kits import BackdoorSettings, ClientSettings, Kit, KitData

EXAMPLE = f"{Path(__file__).parents[2] / 'examples' / 'my_data.py'}:Stripes"


def kit_in(folder, **settings):
    return Kit(folder, ClientSettings(1, 0, "localhost", 1, "0" * 64, **settings))


def test_a_client_reads_its_photos_at_each_shape_that_it_is_asked_for(
    tmp_path, write_classes, photo
):
    write_classes(tmp_path, ["images/a", "images/b", "target", "sources/c"])
    Image.new("RGBA", (40, 40), (255, 0, 0, 51)).save(tmp_path / "tint.png")
    backdoor = BackdoorSettings("target", "sources", "tint.png")
    kit = kit_in(tmp_path, data=KitData(drawings=False, rotations=False), backdoor=backdoor)
    held = load_holdings(kit, Progress(), (20, 20, 3))
    assert held.data.rotations == 1
    assert np.array_equal(held.data.heldout[1], [photo("images/b/3")])
    assert (held.trigger(0 * held.split.backdoor[0].attacker) == (51, 0, 0)).all()
    grey = load_holdings(kit_in(tmp_path, data=kit.settings.data), Progress(), (20, 20))
    assert np.array_equal(grey.data.heldout[1], [photo("images/b/3").convert("L")])


def test_a_kits_custom_data_takes_the_place_of_its_images(tmp_path):
    kit = kit_in(tmp_path, data=KitData(_target_=EXAMPLE, args={"kinds": 3, "images": 8}))
    data = load_holdings(kit, Progress(), (16, 16, 3)).data
    assert (np.shape(data.classes), np.shape(data.heldout)) == (
        (3, 6, 16, 16, 3),
        (3, 2, 16, 16, 3),
    )
