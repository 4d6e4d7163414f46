import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedmeta.core.errors import ConfigError
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.storage.folder import RunFolder


def points(reader, tag):
    return [(event.step, pytest.approx(event.value)) for event in reader.Reload().Scalars(tag)]


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_events_follow_the_rounds_and_a_resume_repeats_none(run, tmp_path, monkeypatch):
    folder, replace = RunFolder(tmp_path / "run"), type(tmp_path).replace

    def stop_between_a_line_and_its_checkpoint(source, target):
        if target.name == "poisoned.safetensors":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "replace", stop_between_a_line_and_its_checkpoint)
        with pytest.raises(KeyboardInterrupt):
            run("tensorboard=true", "eval.every=1", f"out={folder.path}")
    watching = EventAccumulator(str(folder.tensorboard))
    assert [step for step, _ in points(watching, "round/accuracy")] == [1, 2, 3]

    result = simulation.resume(folder.path, [], Progress())
    fresh = EventAccumulator(str(folder.tensorboard), purge_orphaned_data=False)
    lines = folder.metrics()
    assert [line["round"] for line in lines] == [1, 2, 3, 4]
    for reader in (fresh, watching):
        for key in ("accuracy", "backdoor_heldout"):
            assert points(reader, f"round/{key}") == [(line["round"], line[key]) for line in lines]
    assert points(fresh, "clients/accepted") == [(1, 4), (2, 4), (3, 4), (4, 3)]
    assert points(fresh, "clean/finetune/b/10-shot/accuracy") == [
        (4, result.results[0]["accuracy"])
    ]


def test_without_tensorboard_nothing_is_begun(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fedmeta.core.extras.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"pip install '.\[tensorboard\]'"):
        run("tensorboard=true")
    assert not list(tmp_path.iterdir())


def test_a_run_has_no_events_unless_asked(finished):
    assert not RunFolder(finished.folder).tensorboard.exists()
