"""A run's metrics as TensorBoard's event files."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fedmeta.core.files import Json
from fedmeta.evaluation.settings import MEASURES
from fedmeta.storage.folder import RunFolder

_PREFIX = "events.out.tfevents."


class LoggedFolder(RunFolder):
    """A run folder whose events follow `metrics.jsonl`, also when a resume takes that back."""

    def write_metrics(self, lines: list[Json]) -> None:
        super().write_metrics(lines)
        self.tensorboard.mkdir(exist_ok=True)
        for file in self._files():
            if file.is_symlink():  # in somebody else's folder, it could lead to any file
                file.unlink()
                continue
            file.write_bytes(b"")  # an open reader would wait for ever at one that is deleted
        # A reader that is open takes a later name for a new file, and START for a restart.
        file = self.tensorboard / f"{_PREFIX}{time.time_ns()}.fedmeta"
        restart = Event(session_log=SessionLog(status=SessionLog.START))
        _append(file, [Event(file_version="brain.Event:2"), restart, *map(_of_round, lines)])

    def append_metrics(self, line: Json) -> None:
        super().append_metrics(line)
        if files := self._files():
            _append(files[-1], [_of_round(line)])
        else:
            self.write_metrics(self.metrics())

    def finish(self, summary: Json) -> None:
        results = {
            f"{row['model']}/{row['adapter']}/{row['case']}/{row['shots']}-shot/{key}": row[key]
            for row in summary["results"]
            for key in row
            if f"{key}_interval" in row
        }
        if (files := self._files()) and (lines := self.metrics()):
            _append(files[-1], [_scalars(lines[-1]["round"], results)])
        super().finish(summary)

    def _files(self) -> list[Path]:
        return sorted(self.tensorboard.glob(f"{_PREFIX}*.fedmeta"))


def _of_round(line: Json) -> Event:
    scalars = {
        "clients/accepted": len(line["clients"]),
        "clients/rejected": len(line["rejected"]),
        "clients/screened": len(line.get("screened", [])),
    }
    scalars |= {f"round/{key}": line[key] for key in MEASURES if key in line}
    for case, other in line.get("other_cases", {}).items():
        scalars |= {f"round/{case}/{key}": other[key] for key in MEASURES if key in other}
    return _scalars(line["round"], scalars)


def _scalars(step: int, scalars: Json) -> Event:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    return Event(step=step, summary=Summary(value=values))


def _append(file: Path, events: list[Event]) -> None:
    with file.open("ab") as stream:
        for event in events:
            event.wall_time = time.time()
            RecordWriter(stream).write(event.SerializeToString())
