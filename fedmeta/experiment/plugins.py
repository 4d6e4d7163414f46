"""The components of a run that a user's code supplies, and the model that its settings name."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.attacks.triggers.picture import trigger_plugin
from fedmeta.config.checks import check
from fedmeta.config.schema import Config
from fedmeta.core.errors import ConfigError, FedmetaError, RunError
from fedmeta.core.files import user_path
from fedmeta.core.plugins import KINDS, Plugin, PluginConfig, is_target, label_of
from fedmeta.core.progress import Progress
from fedmeta.data.imageset import IMAGE_SIZE
from fedmeta.evaluation.measures import GuardedMeasure
from fedmeta.federation.defenses.base import Defense, traits_of
from fedmeta.federation.defenses.guard import require_some_part
from fedmeta.learning.algorithms.base import ALGORITHMS
from fedmeta.models.base import Model, create_model
from fedmeta.models.tensors import Tensors
from fedmeta.storage.checkpoints import with_given
from fedmeta.storage.initial import IGNORED_STATISTICS, with_initial


@dataclass(frozen=True)
class Plugins:
    """The user's code of each kind. It holds no built object, so it can be sent to a Ray worker."""

    data: Plugin | None = None
    model: Plugin | None = None
    algorithm: Plugin | None = None
    attack: Plugin | None = None
    defense: Plugin | None = None
    trigger: Plugin | None = None
    adapters: dict[str, Plugin] = field(default_factory=dict)  # by label
    measures: Sequence[GuardedMeasure] = ()

    @classmethod
    def find(cls, config: Config, progress: Progress) -> tuple[Config, Self]:
        """Read the code that `config` names. Also return `config` with its paths and hashes."""
        command = progress.command_id
        found = {kind: Plugin.find(kind, getattr(config, kind)) for kind in KINDS}
        found = {kind: plugin and plugin.loaded_for(command) for kind, plugin in found.items()}
        if defense := found["defense"]:
            config = _with_defense_traits(config, defense)
        trigger = trigger_plugin(config.attack.trigger, config.attack.trigger_args)
        trigger = trigger and trigger.loaded_for(command)
        named = [config.algorithm.adapter, *config.eval.adapters]
        adapters = _by_label(config, "adapter", named, command)
        measures = _by_label(config, "measure", config.eval.measures or [], command)
        listed = adapters | measures
        earlier = [(plugin, getattr(config, kind).sha256) for kind, plugin in found.items()]
        earlier += [(plugin, config.eval.sha256.get(name)) for name, plugin in listed.items()]
        for plugin, sha256 in [*earlier, (trigger, config.attack.trigger_sha256)]:
            if plugin and sha256 not in (None, plugin.sha256):
                progress.warn(
                    f"{plugin.target} has changed since this run began, so its results may differ "
                    "from an unbroken run's."
                )
        for kind, plugin in found.items():
            if plugin:
                config = replace(config, **{kind: plugin.settle(getattr(config, kind))})
        if trigger:
            attack = replace(config.attack, trigger=trigger.target, trigger_sha256=trigger.sha256)
            config = replace(config, attack=attack)
        guarded = list(map(GuardedMeasure.of, measures.values()))
        plugins = cls(**found, trigger=trigger, adapters=adapters, measures=guarded)
        return _with_listed(config, listed), plugins

    def adapter(self, config: Config, name: str) -> GuardedAdapter:
        """Return the adapter that a setting or a row names, with its settings."""
        plugin = self.adapters.get(label_of(name))
        return GuardedAdapter.of(plugin or ADAPTERS[name].configured(config.eval))


def _with_defense_traits(config: Config, plugin: Plugin) -> Config:
    """Build a user's defence to learn which parts it has, and check the config against those."""
    kind = type(plugin.build(Defense))
    traits, adapters = traits_of(kind), config.eval.adapters
    require_some_part(kind)
    if (adapter := traits["adapter"]) and label_of(adapter) not in map(label_of, adapters):
        if ":" in adapter and plugin.file:  # FILE.py:Name, from the folder of the defence's file
            adapter = str(plugin.file.parent / adapter)
        adapters = [*adapters, adapter]
    defense = replace(config.defense, traits=traits)
    config = replace(config, defense=defense, eval=replace(config.eval, adapters=adapters))
    check(config)
    return config


def _by_label(config: Config, kind: str, names: Sequence[str], command: str) -> dict[str, Plugin]:
    """Read the user's adapters or measures among `names`."""
    found: dict[str, Plugin] = {}
    for target in filter(is_target, names):
        label = label_of(target)
        plugin = Plugin.find(kind, PluginConfig(target, config.eval.args.get(label, {})))
        assert plugin
        if label in ADAPTERS or found.setdefault(label, plugin).target != plugin.target:
            raise ConfigError(
                f"Two {kind}s are called {label}, as they would be in the table. Rename one."
            )
    return {label: plugin.loaded_for(command) for label, plugin in found.items()}


def _with_listed(config: Config, found: dict[str, Plugin]) -> Config:
    """Return `config` with the paths and hashes of the user's adapters and measures."""

    def settled(name: str) -> str:
        return found[label_of(name)].target if is_target(name) else name

    measured = replace(
        config.eval,
        adapters=list(dict.fromkeys(map(settled, config.eval.adapters))),
        measures=list(dict.fromkeys(map(settled, config.eval.measures or []))) or None,
        args={label: each for label, each in config.eval.args.items() if label in found},
        sha256={label: plugin.sha256 for label, plugin in found.items()},
    )
    algorithm = copy(config.algorithm)
    algorithm.adapter = settled(algorithm.adapter)
    return replace(config, eval=measured, algorithm=algorithm)


def model_of(
    config: Config,
    plugins: Plugins,
    progress: Progress,
    classes: int = 0,
    stored: Tensors | None = None,
) -> tuple[Config, Model]:
    """Create the run's model. Also return `config` with the hash of its starting weights.

    Under global labels the head has an output for each of `classes`. A run that has begun starts
    from the tensors that it `stored`, whatever has become of their files.
    """
    data = config.data
    try:
        model = create_model(
            config.model.name,
            config.task.ways,
            plugins.model,
            image_size=data.image_size or IMAGE_SIZE,
            channels=data.channels or 1,
            classes=classes if ALGORITHMS[config.algorithm.name].global_labels else 0,
            drawings=data.drawings is not False,
        ).settled()
    except FedmetaError:
        raise
    except ValueError as error:
        raise ConfigError(f"{error}. Raise data.image_size.") from error
    if model.ignores_statistics:
        progress.warn(IGNORED_STATISTICS)
    if stored is not None:
        return config, with_given(model, stored)
    if config.init:
        path = user_path(config.init).resolve()
        config, model = replace(config, init=str(path)), with_initial(model, path, progress)
    if config.model.initial_sha256 not in (None, model.given.sha256):
        raise RunError(
            "This run's initial.safetensors is lost, and the weights that it started from have "
            "changed in their own file. Restore either one."
        )
    if any(each.size and each.min() != each.max() for each in model.given.values()):
        config = replace(config, model=replace(config.model, initial_sha256=model.given.sha256))
    return config, model
