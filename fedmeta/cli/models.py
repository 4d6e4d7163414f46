"""The commands that take a checkpoint home: `classify` and `export`."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmeta.core.errors import RunError

if TYPE_CHECKING:
    from fedmeta.api.recipe import Recipe

app = typer.Typer(rich_markup_mode=None)

Checkpoint = Annotated[Path, typer.Argument(help="A file from a run's checkpoints folder.")]
Examples = Annotated[Path, typer.Argument(help="A folder of trusted images for each label.")]
Own = Annotated[
    Path | None,
    typer.Option(help="More trusted classes, laid out like EXAMPLES, for the sanitizer."),
]
Steps = Annotated[int | None, typer.Option(help="The sanitizer's training steps.")]
Start = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|pretrained",
        help="Trusted weights for the student to start from: a file, or those in the model's code.",
    ),
]
AsIs = Annotated[
    bool, typer.Option("--as-is", help="Do not sanitize: for a model that you have sanitized.")
]
Tolerate = Annotated[
    int | None, typer.Option(help="The hostile clients that cohorts' vote is to withstand: 1.")
]
Cache = Annotated[bool, typer.Option(help="Keep the sanitized model, and reuse it.")]
Model = Annotated[str | None, typer.Option(metavar="FILE.py:Name", help="Your own model's code.")]
Adapter = Annotated[
    str | None,
    typer.Option(metavar="FILE.py:Name", help="Your own adapter, in the sanitizer's place."),
]
Arguments = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument of its constructor.")
]


@app.command()
def classify(
    context: typer.Context,
    checkpoint: Checkpoint,
    examples: Examples,
    images: Annotated[list[Path], typer.Argument(help="Folders or files of new images.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="A new CSV file. Default: standard output."),
    ] = None,
    own: Own = None,
    steps: Steps = None,
    start: Start = None,
    as_is: AsIs = False,
    tolerate: Tolerate = None,
    abstain: Annotated[
        bool, typer.Option("--abstain", help="Leave a label empty if it is not certified.")
    ] = False,
    cache: Cache = True,
    model: Model = None,
    model_arg: Arguments = None,
    adapter: Adapter = None,
    adapter_arg: Arguments = None,
) -> None:
    """Sanitize a shared model, and label new images with it.

    Writes CSV with the columns image, label and confidence. The models of cohorts vote, and the
    column certified then has the most hostile clients that could not have changed the label.
    """
    from fedmeta.api import classifier
    from fedmeta.core.files import write_atomically
    from fedmeta.tables.export import as_csv, for_excel

    progress = context.obj
    if out and out.exists():
        raise RunError(f"{out} exists, and is never overwritten. Give --out another name.")
    predictions = classifier.classify(
        checkpoint, examples, images, _recipe(context.params), progress
    )
    header = ["image", "label", "confidence"]
    rows = [[str(each.image), each.label or "", f"{each.confidence:.4f}"] for each in predictions]
    if predictions[0].certified is not None:
        header.append("certified")
        rows = [[*row, str(each.certified)] for row, each in zip(rows, predictions, strict=True)]
    table = as_csv(header, rows)
    if out is None:
        typer.echo(table, nl=False)
        return
    write_atomically(out, for_excel(table))
    progress.note(f"{len(predictions):,} predictions: {out}")


@app.command()
def export(
    context: typer.Context,
    checkpoint: Checkpoint,
    examples: Examples,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="A new .onnx or .pt2 file.")
    ],
    own: Own = None,
    steps: Steps = None,
    start: Start = None,
    as_is: AsIs = False,
    tolerate: Tolerate = None,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Write it even if the defence has ruined it.")
    ] = False,
    cache: Cache = True,
    model: Model = None,
    model_arg: Arguments = None,
    adapter: Adapter = None,
    adapter_arg: Arguments = None,
) -> None:
    """Write the classifier that classify would use, as a file that needs no fedmeta.

    It takes images of shape (count, channels, size, size), as floats from 0 to 1, and gives the
    probabilities of the examples' classes. A vote of cohorts also gives each certificate.
    """
    from fedmeta.api import exporting

    exporting.export(checkpoint, examples, out, _recipe(context.params), accept_loss, context.obj)


def _recipe(options: dict[str, Any]) -> "Recipe":
    """Take from a command's options those that a recipe has under the same name."""
    from fedmeta.api.recipe import Recipe
    from fedmeta.config.mappings import arguments_of

    return Recipe(
        model_args=arguments_of(options["model_arg"] or []),
        adapter_args=arguments_of(options["adapter_arg"] or []),
        **{each.name: options[each.name] for each in fields(Recipe) if each.name in options},
    )
