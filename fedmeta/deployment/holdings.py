"""A deployed client's own images."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fedmeta.attacks.triggers.guard import GuardedTrigger
from fedmeta.attacks.triggers.marks import Unmarked
from fedmeta.attacks.triggers.picture import create_trigger, trigger_plugin
from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data.copies import Seen, told
from fedmeta.data.episodes import ROTATIONS
from fedmeta.data.folders import list_classes, list_images, read_labelled, stamp_of
from fedmeta.data.forms import Form
from fedmeta.data.imageset import IMAGE_SIZE, ImageSet, kept_in
from fedmeta.data.sets.custom import CustomData
from fedmeta.data.split import ClientData, Reserved, Split
from fedmeta.deployment.kits import ClientKit

MOST_IMAGES = 200_000
_HELD_OUT = 4  # one image in this many, where no folder of them is named


@dataclass(frozen=True)
class Holdings:
    split: Split  # of this one client
    trigger: GuardedTrigger

    @property
    def data(self) -> ClientData:
        return self.split.clients[0]


def misreading(kit: ClientKit, drawings: bool) -> str | None:
    """Tell how the kit would misread a model's images, which are `drawings` or photographs."""
    if kit.settings.data.drawings == drawings:
        return None
    kinds = {True: "drawings", False: "photographs"}
    return (
        f"the model is for {kinds[drawings]} (data.drawings={str(drawings).lower()}), and the kit "
        f"reads its images as {kinds[not drawings]} (`drawings` under [data] in client.toml)"
    )


def load_holdings(
    kit: ClientKit, progress: Progress, shape: tuple[int, ...] = (IMAGE_SIZE, IMAGE_SIZE)
) -> Holdings:
    """Read the client's images at `shape`, which is the model's."""
    settings = kit.settings
    form, plugin = Form.of(shape, settings.data.drawings), kit.plugin("data")

    backdoor, folders = settings.backdoor, [None if plugin else settings.images, settings.heldout]
    files = {
        name: list_classes(kit.path(name), MOST_IMAGES, progress)
        for name in filter(None, [*folders, backdoor.sources if backdoor else None])
    }
    groups = [paths for listed in files.values() for paths in listed.values()]
    groups += [list_images(kit.path(backdoor.target), MOST_IMAGES, progress)] if backdoor else []
    # Together, so that one scale serves them all.
    decoded = iter(_decoded(kit, groups, form, progress) if groups else [])
    classes = {name: {each: next(decoded) for each in listed} for name, listed in files.items()}

    if plugin is None:
        source, training = str(kit.path(settings.images)), classes[settings.images]
    else:
        source, training = plugin.name, CustomData(plugin).classes(form)
    seen, names = Seen(form.drawings), set(training)
    training = seen.new_in(training)
    if len(training) < 2:
        raise DataError(f"{source} has only one class. It needs two or more.")
    if settings.heldout is None:
        cuts = {name: len(each) - len(each) // _HELD_OUT for name, each in training.items()}
        heldout = {
            name: each[cuts[name] :] for name, each in training.items() if each[cuts[name] :].size
        }
        training = {name: each[: cuts[name]] for name, each in training.items()}
    else:
        heldout = seen.new_in(classes[settings.heldout])
        if strangers := sorted(set(heldout) - names):
            raise DataError(
                f"{kit.path(settings.heldout)} has the class {strangers[0]}, which {source} lacks."
            )
    if seen.copies:
        progress.warn(told(seen.copies, "this client's folders"))
    data = ClientData(
        classes=[each for name, each in training.items() if name in heldout],
        heldout=[heldout[name] for name in training if name in heldout],
        reserved=[each for name, each in training.items() if name not in heldout],
        rotations=ROTATIONS if settings.data.rotations else 1,
    )
    if backdoor is None:
        return Holdings(Split([data], [], [], [], []), GuardedTrigger(Unmarked()))

    (target,) = decoded
    named = [("target", target), *classes[backdoor.sources].items()]
    reserved = [Reserved(name, each, each, each, n) for n, (name, each) in enumerate(named)]
    split = Split([data], [], [], reserved[:1], reserved[1:], classes=len(reserved))
    code = trigger_plugin(backdoor.trigger, backdoor.trigger_args, kit.folder)
    return Holdings(split, create_trigger(backdoor.trigger, shape, kit.folder, code, form.drawings))


def _decoded(
    kit: ClientKit, groups: list[list[Path]], form: Form, progress: Progress
) -> Iterable[Pixels]:
    """Decode only what has changed: a stock SuperNode starts a process for each message."""
    # A client checks its images at 28 x 28 when it starts, before a server has named a shape.
    name = hashlib.sha256(repr(form.shape == Form().shape).encode()).hexdigest()[:16]
    return kept_in(
        kit.state / "images" / f"{name}.safetensors",
        lambda: ImageSet(name, [], read_labelled(groups, form, progress)),
        stamp_of((path for group in groups for path in group), form, list(map(len, groups))),
    ).images
