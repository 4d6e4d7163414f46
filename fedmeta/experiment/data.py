"""A simulation's data: loaded, its open settings settled, and split among the clients."""

from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from fedmeta.config.checks import check
from fedmeta.config.schema import Config, DataConfig, FederationConfig
from fedmeta.core.errors import ConfigError
from fedmeta.core.plugins import Plugin
from fedmeta.core.progress import Progress
from fedmeta.core.settings import specs_of
from fedmeta.data.copies import copies_across_classes, distinct, told, without_near_copies
from fedmeta.data.forms import Form
from fedmeta.data.generated import with_generated_alphabets
from fedmeta.data.imageset import ImageSet
from fedmeta.data.isolated import isolated_attack_classes, isolated_split
from fedmeta.data.layouts import some_of
from fedmeta.data.reserved import attack_classes
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.data.settings import BENIGN_DRAWINGS
from fedmeta.data.split import Split, make_split, without_exact_copies
from fedmeta.experiment.charged import require_isolation
from fedmeta.experiment.earlier import keeps_near_copies, require_same_images, require_same_split
from fedmeta.learning.algorithms.base import ALGORITHMS
from fedmeta.learning.algorithms.episodic import Episodic

# The latest set of each command, which has one `Progress`. A sweep so looks at its files once,
# and a later call in the same process sees what has changed.
_LOADED: WeakKeyDictionary[Progress, tuple[list[object], ImageSet, Path | None]] = (
    WeakKeyDictionary()
)


def load_data(config: Config, plugin: Plugin | None, progress: Progress) -> tuple[Config, ImageSet]:
    """Return the images, and `config` with its data and its attack's classes settled."""
    keys, images, root = _LOADED.get(progress, ([], None, None))
    if images is None or _key(config, plugin) not in keys:
        keys, source = [_key(config, plugin)], DATA_SETS.build(config.data, plugin)
        images, root = source.load(config.data, progress)
        if config.data.earlier_rules:
            progress.warn(
                "This run reads its images as an earlier fedmeta did: copies stay in, a split may "
                "be missed, and each image of more than 8 bits has a scale of its own."
            )
        elif keeps_near_copies(config, images):
            progress.warn(
                "This run was stored by fedmeta 0.1, and keeps the near copies among its images. "
                "They can make its accuracy too high. A new run leaves them out."
            )
        elif not source.like_omniglot:
            images = _without_copies(images, config, root or config.data.label, progress)
    require_same_images(config, images)
    settled = _with_a_client_for_each_folder(_settled(config, images, root), images, progress)
    _LOADED[progress] = [keys[0], _key(settled, plugin)], images, root
    if settled.data.alpha != DataConfig.alpha and settled.data.partition != "dirichlet":
        progress.warn("data.alpha has no effect without data.partition=dirichlet.")
    split = split_of(settled, images)
    require_same_split(config, images, split)
    require_isolation(settled, split, progress)
    _require_room_for_episodes(settled, split)
    if not settled.generated_characters:
        _warn_of_repeats(settled, split, progress)
    return settled, images


def split_of(config: Config, images: ImageSet) -> Split:
    data, characters = config.data, config.generated_characters
    if data.isolated:
        return isolated_split(
            images,
            data,
            attackers=config.attackers,
            targets=config.targets,
            backdoor=config.attack.backdoor or [],
            ways=config.task.ways,
        )
    split = make_split(
        images,
        data,
        clients=config.federation.clients,
        attackers=config.attackers,
        targets=config.targets,
        backdoor=config.attack.backdoor or [],
        share_backdoor=config.attack.case != "a",
        ways=0 if characters else config.task.ways,
    )
    return with_generated_alphabets(split, data, characters) if characters else split


def _key(config: Config, plugin: Plugin | None) -> object:
    """Return the settings that decide which images are loaded."""
    data = config.data
    form = data.image_size, data.channels, data.drawings
    extra = [getattr(data, name) for name in specs_of(DATA_SETS[data.name])]
    return (
        data.name,
        data.root,
        form,
        data.partition == "folders",
        data.earlier_rules,
        data.earlier_sha256,
        data.isolated,
        data.keep_near_copies,
        plugin,
        extra,
    )


def _settled(config: Config, images: ImageSet, root: Path | None) -> Config:
    form, rotations = Form.of(images.shape, images.drawings), config.data.rotations
    if rotations is None:
        rotations = DATA_SETS[images.name].like_omniglot
    data = replace(
        config.data,
        name=images.name,
        root=str(root.resolve()) if root else None,
        imbalance=config.data.spread,
        earlier_sha256=images.sha256 if keeps_near_copies(config, images) else None,
        image_size=form.side,
        channels=form.channels,
        drawings=form.drawings,
        rotations=rotations and not ALGORITHMS[config.algorithm.name].global_labels,
    )
    choose = isolated_attack_classes if data.isolated else attack_classes
    targets, backdoor = choose(images, config.targets, config.attack.backdoor or [])
    target = config.attack.target if config.targets else targets[0]
    return replace(
        config, data=data, attack=replace(config.attack, target=target, backdoor=backdoor)
    )


def _with_a_client_for_each_folder(config: Config, images: ImageSet, progress: Progress) -> Config:
    asked, found = config.federation.clients, len(images.clients)
    if config.data.partition != "folders" or asked == found:
        return config
    folders = f"data.partition=folders finds {found} clients: {some_of(images.clients)}."
    if asked != FederationConfig.clients:
        raise ConfigError(f"{folders} Set federation.clients={found}, not {asked}.")
    progress.note(f"{folders} So federation.clients={found}.")
    config = replace(config, federation=replace(config.federation, clients=found))
    check(config)
    return config


def _require_room_for_episodes(config: Config, split: Split) -> None:
    if (classes := split.rotations * len(split.meta_test)) < config.eval_ways:
        raise ConfigError(f"eval.ways={config.eval_ways} exceeds the {classes} meta-test classes.")
    if issubclass(ALGORITHMS[config.algorithm.name], Episodic) and not config.generated_characters:
        for number, client in enumerate(split.clients):
            if max(map(len, client.classes)) < 2:
                raise ConfigError(
                    f"algorithm={config.algorithm.label} needs two training images of a class, one "
                    f"to show and one to ask about, and client {number} has one of each. Add "
                    "images, or choose algorithm=reptile."
                )
    # Up to Omniglot's 10 shots, a small class repeats its images.
    most = max(BENIGN_DRAWINGS, min(map(len, split.meta_test)) - 1)
    for key, shots in (("task.shots", config.task.shots), ("eval.shots", max(config.eval_shots))):
        if shots > most:
            raise ConfigError(
                f"{key}={shots} must be at most {most}, so that the smallest meta-test class "
                "keeps an image to ask about."
            )


def _without_copies(
    images: ImageSet, config: Config, where: object, progress: Progress
) -> ImageSet:
    with progress.task("Look for copies", 0):
        kept = images if config.data.keep_near_copies else without_near_copies(images)
    lost = np.subtract(images.counts, distinct(kept).images.counts)
    if lost.any():
        names = [name for name, count in zip(images.characters, lost, strict=True) if count]
        warning = f"{told(lost.sum(), where)} They are in {some_of(names)}."
        if across := copies_across_classes(images):
            warning += f" {across:,} of them copy an image of another class."
        if kept is not images:
            warning += " If they only look alike, set data.keep_near_copies=true."
        progress.warn(warning)
    # Elsewhere the split leaves out exact copies.
    return without_exact_copies(kept) if config.data.isolated else kept


def _warn_of_repeats(config: Config, split: Split, progress: Progress) -> None:
    fewest: dict[int, int] = {}
    for client in split.clients:
        for label, images in zip(client.labels, client.training, strict=True):
            if len(images) < fewest.get(label, config.task.shots):
                fewest[label] = len(images)
    if fewest:
        ranked = sorted(fewest, key=lambda label: (fewest[label], label))
        progress.warn(
            f"Episodes repeat images, as a client has fewer than task.shots={config.task.shots} "
            f"to train on of: {some_of([f'{split.names[n]} ({fewest[n]})' for n in ranked])}."
        )
