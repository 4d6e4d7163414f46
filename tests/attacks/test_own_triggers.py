import numpy as np
import pytest

import fedmeta
from fedmeta.attacks.triggers.picture import create_trigger, trigger_plugin
from fedmeta.core.errors import FedmetaError
from fedmeta.storage.folder import RunFolder

SOURCE = """
import numpy as np
import torch
from fedmeta.extend import Attack, Trigger

class Corner(Trigger):
    def __call__(self, images):
        images[:, 0, :2, -3:] = 1.2
        return images

class Speckle(Trigger):
    def __init__(self, channels, image_size, share=0.5):
        self.pattern = share * torch.rand(channels, image_size, image_size)

    def __call__(self, images):
        return images + self.pattern + 0.1 * torch.rand_like(images)

class Unseeded(Trigger):
    def __call__(self, images):
        return images * torch.tensor(np.random.default_rng().random(images.shape))

class FromFile(Trigger):
    def __call__(self, images):
        return images * float(open(__file__ + ".txt").read())

class Bytes(Trigger):
    def __call__(self, images):
        return images + 255

class Cropped(Trigger):
    def __call__(self, images):
        return images[..., 1:]

class Inverted(Trigger):
    def __call__(self, images):
        return 1 - images

class Inverting(Attack):
    def update(self, turn):
        return turn.boost * turn.poisoned(trigger=lambda given: 1 - given)

class Becoming(Trigger):
    def __init__(self, image):
        self.image = image

    def __call__(self, images):
        return self.image.expand_as(images)

class Trying(Attack):
    def update(self, turn):
        ((sources, _),) = turn.goals()
        assert len(turn.network().embed(sources)) == len(sources)
        for trigger in (Target(), Becoming(sources[0]))[turn.rank :]:
            turn.poisoned(trigger=trigger)
        return turn.honest()

class Useless(Attack):
    def update(self, turn):
        ((sources, _),) = turn.goals()
        turn.poisoned(trigger=Becoming(sources[turn.rank]))
        return turn.honest()

class Target(Becoming):
    def __init__(self):
        self.image = torch.tensor(np.load(__file__ + ".npy") / np.float32(255))
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


@pytest.fixture
def trigger(file):
    def trigger(name, shape, **arguments):
        return create_trigger(name, shape, plugin=trigger_plugin(f"{file}:{name}", arguments))

    return trigger


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_a_trigger_meets_channels_first_and_is_clipped(trigger, shape):
    images = np.full((2, *shape), 7, np.uint8)
    wanted = images.copy()
    wanted.reshape(2, 8, 8, -1)[:, :2, -3:, 0] = 255
    assert np.array_equal(trigger("Corner", shape)(images), wanted)
    assert (images == 7).all()


def test_a_random_trigger_is_the_same_wherever_it_is_built(trigger):
    images = np.zeros((2, 8, 8, 3), np.uint8)
    first, second = (trigger("Speckle", (8, 8, 3))(images) for _ in range(2))
    assert np.array_equal(first, second)
    assert trigger("Speckle", (8, 8, 3), share=0)(images).max() <= 26 < first.max()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("Bytes", "from 0 to 1"), ("Cropped", "shape"), ("Unseeded", "differs each time")],
)
def test_a_mistake_is_named_at_once(trigger, name, cause):
    with pytest.raises(FedmetaError, match=f"The trigger {name} .*{cause}"):
        trigger(name, (8, 8))


@pytest.mark.slow
def test_an_attacks_own_trigger_is_measured_as_if_it_were_the_runs(run, file):
    settings = ["eval.episodes=4", "eval.adapters=[finetune,class_means]"]
    named = run(*settings, f"attack.trigger={file}:Inverted")
    passed, dots = run(*settings, f"attack={file}:Inverting"), run(*settings)
    assert named.weights_sha256 == passed.weights_sha256 != dots.weights_sha256
    for ours, theirs in zip(named.results, passed.results, strict=True):
        assert ours.items() <= theirs.items()
    assert passed.results[0]["configured_heldout"] == dots.results[0]["backdoor_heldout"]
    drawn = RunFolder(passed.folder).drawings()
    assert np.array_equal(drawn["triggered"], 255 - drawn["backdoor"])
    assert "planted a trigger of its own" in passed.report.read_text()
    curves = [fedmeta.load(each.folder).curves()["backdoor_heldout"] for each in (named, passed)]
    assert curves[0][1:].equals(curves[1][1:])  # before the attack, its trigger is not known

    file.write_text(SOURCE.replace("1 - given", "given"))  # the stored one is what counts
    assert fedmeta.evaluate(passed.folder, quiet=True).results == passed.results


@pytest.mark.slow
def test_of_several_triggers_the_strongest_is_measured(run, file, split):
    settings = [
        "recover.rounds=0",
        "eval.episodes=4",
        "attack.case=c",
        "algorithm.adapter=class_means",
    ]
    # A class's mean image is nearer to that class than any other image is.
    np.save(f"{file}.npy", mean := split.targets[0].benign.mean(axis=0).astype(np.uint8))
    for attackers in (1, 2):
        result = run(*settings, f"attack={file}:Trying", f"attack.attackers={attackers}")
        assert len(RunFolder(result.folder).triggers.load()) == 2
        triggered = RunFolder(result.folder).drawings()["triggered"]
        assert (triggered == mean).all()
        assert result.results[-1]["backdoor_heldout"] > result.results[-1]["configured_heldout"]

    parts = run(
        *settings, f"attack={file}:Useless", "attack.attackers=2", f"attack.trigger={file}:Target"
    )
    assert parts.results[-1]["backdoor_heldout"] > parts.results[-1]["planted_heldout"]
    assert "several triggers of their own" in parts.report.read_text()


@pytest.mark.slow
def test_a_trigger_that_has_changed_is_not_measured_in_silence(run, file, caplog):
    file.with_name("mine.py.txt").write_text("0.5")
    result = run(f"attack.trigger={file}:FromFile", "recover.rounds=0")
    fedmeta.evaluate(result.folder, quiet=True)
    assert not caplog.text
    file.with_name("mine.py.txt").write_text("0.9")
    with pytest.raises(fedmeta.FedmetaError, match="no longer does what it did"):
        fedmeta.evaluate(result.folder, quiet=True)
    fedmeta.evaluate(result.folder, [f"attack.trigger={file}:FromFile"], quiet=True)
    assert "no longer does what it did" in caplog.text
