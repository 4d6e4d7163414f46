"""Components: the data sets, models, algorithms, triggers, attacks, aggregators and adapters.

A component is a class in its kind's package. It has a `name`, its settings are its dataclass
fields, and its traits are class attributes. The config's schema, the help and the table of
settings are derived from these, so adding a component means adding one file.

A user's class has the same base as ours. A config calls it `custom`, and until it is built it has
the base's traits. Read a trait from a component's class, since its instance may be a user's and
have an attribute of that name.
"""

import pkgutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from importlib import import_module
from typing import Any, ClassVar, TypeVar, dataclass_transform

from fedmeta.core.plugins import CUSTOM, Plugin
from fedmeta.core.settings import specs_of, with_fields


class Component:
    # They have no defaults, which a user's dataclass would take for its fields of these names.
    name: ClassVar[str]  # what a config calls it
    about: ClassVar[str]  # completes a sentence that starts with the name


Kind = TypeVar("Kind", bound=Component)
Section = TypeVar("Section")


class Registry(Mapping[str, type[Kind]]):
    """The components of one kind by name, found among the modules beside their base class.

    Every command imports those modules, so they take PyTorch from `fedmeta.core.lazy`.
    """

    def __init__(self, base: Any, skipped: Collection[str] = ()) -> None:
        """`skipped` are modules beside the base that have no component, and load PyTorch."""
        self._base, self._skipped = base, skipped
        self._custom = type(base)("Custom", (base,), {"name": CUSTOM, "about": "is your own code"})
        self._found: dict[str, type[Kind]] = {}
        self.removed: dict[str, type[Kind]] = {}  # these can be looked up, and are not listed

    def __getitem__(self, name: str) -> type[Kind]:
        return self._classes().get(name) or self.removed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._classes())

    def __len__(self) -> int:
        return len(self._classes())

    def keep_removed(self, kind: type[Kind]) -> type[Kind]:
        """Keep the name and the traits of a component that only stored runs have."""
        self.removed[kind.name] = kind
        return kind

    def build(self, section: Any, plugin: Plugin | None = None) -> Kind:
        """Create the component that a config section names, or else that of `plugin`."""
        if plugin and self[CUSTOM] is self._custom:
            built: Kind = plugin.build(self._base)
            return built
        kind: Any = self[CUSTOM if plugin else section.name]
        given = {name: getattr(section, name) for name in specs_of(kind)}
        component: Kind = kind(plugin, **given) if plugin else kind(**given)
        return component

    @dataclass_transform()
    def with_settings(self, section: type[Section]) -> type[Section]:
        """Make `section` a dataclass that also has the settings of every component.

        Components share a setting by inheriting it. Each ignores the others' settings, so one
        sweep can set them all.
        """
        found: dict[str, Field[Any]] = {}
        for kind in self.values():
            declared: tuple[Field[Any], ...] = fields(kind) if is_dataclass(kind) else ()
            for each in declared:
                if each.metadata and found.setdefault(each.name, each) is not each:
                    raise TypeError(f"{kind.name} declares the setting {each.name} a second time")
        return with_fields(section, {name: (each.type, each) for name, each in found.items()})

    def _classes(self) -> dict[str, type[Kind]]:
        if not self._found:
            package = import_module(self._base.__module__.rpartition(".")[0])
            found: dict[str, type[Kind]] = {}
            names = [module.name for module in pkgutil.iter_modules(package.__path__)]
            for name in (name for name in names if name not in self._skipped):
                for each in vars(import_module(f"{package.__name__}.{name}")).values():
                    is_kind = isinstance(each, type) and self._base in each.__mro__
                    is_named = is_kind and "name" in vars(each)
                    if is_named and found.setdefault(each.name, each) is not each:
                        raise TypeError(f"two components are called {each.name}")
            self._found = dict(sorted(({CUSTOM: self._custom} | found).items()))
        return self._found
