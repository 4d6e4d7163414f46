"""A client's own use: sanitize a shared model, then classify new images by a few examples."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from fedmeta.api.cost import tell
from fedmeta.api.defending import MOST_IMAGES, Shared
from fedmeta.api.recipe import Location, Recipe, as_path
from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.core.result import Prediction
from fedmeta.data.folders import blank_among, list_images


def classify(
    checkpoint: Location,
    examples: Location,
    new: Location | Iterable[Location],
    recipe: Recipe,
    progress: Progress,
) -> list[Prediction]:
    """See `fedmeta.classify`. Every file is read before the slow part begins."""
    from fedmeta.models.generator import keeping_threads

    shared, paths = Shared(checkpoint, recipe, progress), _image_files(new, progress)
    images, side = shared.read(examples, paths), shared.form.side
    if blank := blank_among(paths, images.new, shared.form):
        names = ", ".join(map(str, blank))
        progress.warn(f"Blank at {side} x {side}, so its label means nothing: {names}.")

    answers = list[tuple[list[float], int]]()
    with keeping_threads():
        vote, cost = shared.defended(images)
        if shared.is_defended:
            tell(cost, progress)
        for ballots in vote.ballots(images.known, images.new):
            answers += zip(ballots.normalised.tolist(), ballots.certified().tolist(), strict=True)
    return [
        Prediction(
            path,
            dict(zip(images.names, probabilities, strict=True)),
            certified if len(vote.starts) > 1 else None,
            abstains=recipe.abstain and certified < max(vote.trim, 1),
        )
        for path, (probabilities, certified) in zip(paths, answers, strict=True)
    ]


def _image_files(images: Location | Iterable[Location], progress: Progress) -> list[Path]:
    files = []
    for path in map(as_path, [images] if isinstance(images, str | PathLike) else images):
        files += [path] if path.is_file() else list_images(path, MOST_IMAGES, progress)
        if len(files) > MOST_IMAGES:
            raise DataError(f"There are more than {MOST_IMAGES:,} images. Use fewer at a time.")
    if not files:
        raise DataError("There are no images to classify.")
    return files
