"""Writing a defended classifier as a file that runs without fedmeta."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.export import Dim, ExportedProgram

from fedmeta.api.cost import Cost, tell
from fedmeta.api.defending import Shared, Vote
from fedmeta.api.recipe import Location, Recipe, as_path
from fedmeta.api.standalone import Standalone, features_of
from fedmeta.core.errors import ConfigError, RunError, first_line, machine_fault
from fedmeta.core.extras import require
from fedmeta.core.files import Json, write_privately
from fedmeta.core.progress import Progress
from fedmeta.data.forms import Form
from fedmeta.models.generator import keeping_threads
from fedmeta.version import __version__

FORMAT = 1


def export(
    checkpoint: Location,
    examples: Location,
    out: Location,
    recipe: Recipe,
    accept_loss: bool,
    progress: Progress,
) -> Path:
    """See `fedmeta.export`. Whatever can be refused before the slow part is."""
    file = as_path(out)
    if (kind := file.suffix.lower()) not in (".onnx", ".pt2"):
        raise ConfigError(f"The name {file} must end in .onnx, or in .pt2 for torch.export.")
    if kind == ".onnx":
        require("onnxscript", "export", "Writing ONNX")
    if file.exists():
        raise RunError(f"{file} exists, and is never overwritten. Give --out another name.")
    shared = Shared(checkpoint, recipe, progress)
    if shared.adapter.adapts:
        raise ConfigError(
            f"The adapter {shared.adapter.label} has an `adapt` of its own, and an exported model "
            "matches class means. Use one that has only `prepare`, or use fedmeta classify."
        )
    images = shared.read(examples)
    with keeping_threads():
        vote, cost = shared.defended(images)
        if cost and cost.is_ruin and not accept_loss:
            raise RunError(f"{cost.complaint} Nothing is written, unless you give --accept-loss.")
        if shared.is_defended:
            tell(cost, progress)
        about = json.dumps(_metadata(images.names, shared.form, vote, cost))
        with progress.task("Export", 0), _tracing(kind):
            known = images.known.batch()
            module = Standalone(features_of(vote.starts, shared.form.drawings), known, vote.trim)
            # The file keeps its example input, which therefore is none of the user's images.
            blank, batch = torch.zeros_like(known.images[:2]), {0: Dim("count")}
            program = torch.export.export(module.eval(), (blank,), dynamic_shapes=[batch])
            content = _content(program, kind, {"fedmeta": about})
    write_privately(file, content)
    progress.note(f"A classifier of {len(images.names):,} classes of {shared.form}: {file}")
    return file


def _metadata(names: list[str], form: Form, vote: Vote, cost: Cost | None) -> Json:
    prepared = (
        "Grey, with ink 1 on paper 0. Pad with paper to a square, and scale that."
        if form.drawings
        else "RGB or grey. Scale the whole picture to a square, with nothing cropped."
    )
    return {
        "format": FORMAT,
        "version": __version__,
        "classes": names,
        "input": {
            "channels": form.channels,
            "size": form.side,
            "range": [0, 1],
            "drawings": form.drawings,
            "preparation": prepared,
        },
        "adapter": vote.adapter.label if vote.adapter.prepares else None,
        "cohorts": len(vote.starts),
        "tolerate": vote.trim,
        "held_out": cost and {"images": cost.images, "before": cost.before, "after": cost.after},
    }


def _content(program: ExportedProgram, kind: str, metadata: dict[str, str]) -> bytes:
    if kind == ".onnx":
        from fedmeta.api.onnx_file import as_onnx

        return as_onnx(program, metadata)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
    torch.export.save(program, content := io.BytesIO(), extra_files=metadata)
    return content.getvalue()


@contextmanager
def _tracing(kind: str) -> Iterator[None]:
    """The exporters' remarks are for their own developers, and their errors are of any class."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.no_grad():
            yield
    except Exception as error:
        if machine_fault(error):
            raise
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        remedy = "Its `forward` may not branch on a tensor's values, or on the size of the batch."
        if kind == ".onnx":
            remedy += " A .pt2 file can hold more kinds of layer, and more than 2 GB."
        raise RunError(f"Cannot export this model: {first_line(cause)}. {remedy}") from error
    finally:
        logger.setLevel(level)
