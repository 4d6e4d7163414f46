"""One scale for a set's images of more than 8 bits, whose files do not say which value is white."""

from collections.abc import Sequence

from fedmeta.core.progress import Progress
from fedmeta.data.decoding import Ranged, Source, black_and_white, extremes_of

Groups = Sequence[Sequence[Source]]


def on_one_scale(groups: Groups, progress: Progress) -> list[list[Source]]:
    """Give the set's deep integer images one black and one white, and its float images another."""
    found = [[extremes_of(source) for source in sources] for sources in groups]
    deep = [each for some in found for each in some if each]
    ranges = {}
    for kind in sorted({each.kind for each in deep}):
        least = min(each.least for each in deep if each.kind == kind)
        most = max(each.most for each in deep if each.kind == kind)
        black, white = ranges[kind] = black_and_white(least, most)
        progress.note(
            f"The images of {kind} run from {least:g} to {most:g}. In all of them, {black:g} is "
            f"read as black and {white:g} as white."
        )
    return [
        [Ranged(s, *ranges[e.kind]) if e else s for s, e in zip(sources, some, strict=True)]
        for sources, some in zip(groups, found, strict=True)
    ]
