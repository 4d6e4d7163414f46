from dataclasses import asdict

from fedmeta.config import compose
from fedmeta.config.schema import Config


def test_sound_settings_are_restored_without_building_the_whole_schema(monkeypatch):
    """That is thirty times slower, and a comparison restores the settings of every run."""
    built, typed = [], compose.typed
    monkeypatch.setattr(compose, "typed", lambda kind, of: built.append(kind) or typed(kind, of))
    assert compose.restore(asdict(Config(seed=3))) == Config(seed=3)
    assert built
    assert Config not in built
