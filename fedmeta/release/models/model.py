"""A released model: public settings and noisy weights, which are all that predicting needs."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator, Field, PositiveInt, TypeAdapter, ValidationError

from fedmeta.core.errors import printable
from fedmeta.core.files import user_path, write_atomically
from fedmeta.privacy import checks
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.values import Floats, column, floats
from fedmeta.release.models.features import MOST_FREQUENCIES, blocks, waves
from fedmeta.release.models.inputs import MOST_COLUMNS, Box, matrix, names_in

FORMAT = 1
LINEAR = ("linear", "ridge", "lasso", "elastic-net")
DENSITIES = ("density", "histogram")
MOST_BINS = 1000
_KINDS = (*LINEAR, *DENSITIES, "gaussian-process", "svm")
_DOCUMENT = "fedmeta released model"
_MOST_BYTES = 16 * 2**20  # the largest model takes 10 MiB

# A file's fields are checked before NumPy sees any of them. NumPy would widen a list of numbers to
# its longest text, and a small file could fill the memory. No fit comes near these magnitudes.
_Item = TypeVar("_Item")
_Pair = Annotated[list[_Item], Field(min_length=2, max_length=2)]
_Row = Annotated[list[_Item], Field(max_length=MOST_COLUMNS, fail_fast=True)]
_Frequency = Annotated[float, Field(ge=-1e12, le=1e12)]
_Frequencies = Annotated[list[_Row[_Frequency]], Field(max_length=MOST_FREQUENCIES, fail_fast=True)]
_Weight = Annotated[float, Field(ge=-1e200, le=1e200)]
_Weights = Annotated[list[_Weight], Field(max_length=2 * MOST_FREQUENCIES, fail_fast=True)]
_Setting = Annotated[Any, AfterValidator(TypeAdapter(float | str | _Row[float]).validate_python)]
_Classes = _Pair[Annotated[float, Field(ge=-math.inf)] | bool] | _Pair[str]


@dataclass(frozen=True, kw_only=True)
class ReleasedModel:
    """A fixed function, which holds no training row. Any number of queries is free.

    Attributes:
        protects: "rows", or "labels" if the inputs are taken to be public.
        hardened: Whether the noise is safe from attacks on floating-point rounding.
        margin: The noise's 95% bound at any one point. None for a linear model.
    """

    kind: str
    epsilon: float
    delta: float = 0.0
    rows: PositiveInt
    protects: str = "rows"
    hardened: bool = True
    settings: dict[str, _Setting]
    columns: _Row[str] | None = None
    target: str | None = None
    bounds_X: _Pair[_Row[float]]
    bounds_y: _Pair[_Row[float]] | None = None
    classes: _Classes | None = None
    margin: float | None = field(default=None, compare=False)
    frequencies: _Frequencies = field(default_factory=list, repr=False)
    weights: _Weights = field(default_factory=list, repr=False)

    @property
    def guarantee(self) -> str:
        price = f"ε = {self.epsilon:g}, δ = {self.delta:g}"
        if self.protects == "labels":
            return (
                f"Only the labels are protected: each is differentially private, with {price}. "
                "The inputs are taken to be public, and the model can reveal them."
            )
        return f"This model is differentially private for each whole row, with {price}."

    @property
    def box(self) -> Box:
        return Box(*np.array(self.bounds_X, dtype=np.float64))

    @property
    def target_box(self) -> Box:
        return Box.of("bounds_y", self.bounds_y)

    @property
    def edges(self) -> Floats:
        """A histogram's bin edges, rounded so that 0.3 is in the bin that starts at 0.3."""
        even = np.linspace(self.bounds_X[0][0], self.bounds_X[1][0], self.settings["bins"] + 1)
        return np.array([float(f"{edge:.15g}") for edge in even])

    def line(self) -> tuple[Floats, float]:
        """Return a linear model's coefficients and intercept, in the columns' own units."""
        box, target, weights = self.box, self.target_box, np.array(self.weights, np.float64)
        slopes = weights[:-1] * target.width / box.width
        at_lower = target.lower + (weights[-1] - weights[:-1].sum() + 1) / 2 * target.width
        return slopes, float(at_lower[0] - slopes @ box.lower)

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the target, the class or the density of each row."""
        values = self.values(X)
        if not self.classes:
            return values
        # As objects, the rows share the two texts, however long they are.
        labels = np.array(self.classes, object if isinstance(self.classes[0], str) else None)
        return np.asarray(labels[(values > 0).astype(int)])

    def values(self, X: ArrayLike) -> Floats:
        """Return what `predict` does, or an SVM's score, which is above 0 for its second class."""
        array, box, weights = self._matrix(X), self.box, np.array(self.weights, np.float64)
        scaled = box.scaled(array)
        if self.kind in LINEAR:
            values = scaled @ weights[:-1] + weights[-1]
        elif self.kind == "histogram":
            bins = np.searchsorted(self.edges[1:-1], array[:, 0], side="right")
            values = weights[bins] * len(weights) / box.width
        else:
            frequencies = np.array(self.frequencies, np.float64)
            parts = blocks(len(array))
            values = np.concatenate([waves(scaled[part], frequencies) @ weights for part in parts])
        if self.kind in DENSITIES:
            inside = ((array >= box.lower) & (array <= box.upper)).all(axis=1)
            return np.where(inside, np.maximum(values, 0), 0)
        return values if self.classes else self.target_box.unscaled(values)

    def _matrix(self, X: ArrayLike) -> Floats:
        array, count, names = matrix(X), len(self.bounds_X[0]), names_in(X)
        if array.shape[1] != count:
            raise PrivacyError(f"The model takes {count} columns, and X has {array.shape[1]}.")
        if names and self.columns and names != self.columns:
            raise PrivacyError(f"X must have the columns {printable(self.columns)}, in that order.")
        return array

    def document(self) -> dict[str, Any]:
        return {"format": FORMAT, "document": _DOCUMENT, "guarantee": self.guarantee} | asdict(self)

    def text(self) -> str:
        lines = (f" {json.dumps(key)}: {json.dumps(each)}" for key, each in self.document().items())
        return "{\n" + ",\n".join(lines) + "\n}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, to a file that does not exist."""
        if os.path.lexists(file := user_path(os.fspath(path))):
            raise PrivacyError(f"{file} exists, and is never overwritten. Name a new file.")
        write_atomically(file, self.text())

    @classmethod
    def from_document(cls, document: Any, source: str = "This") -> Self:
        """Check and open what `document` returned. It need not be trusted."""
        if not (
            isinstance(document, dict)
            and document.get("document") == _DOCUMENT
            and isinstance(version := document.get("format"), int)
        ):
            raise PrivacyError(f"{source} is not a released model. Name a release's model.json.")
        if version != FORMAT:
            raise PrivacyError(
                f"{source} has model format {printable(version, 20)}, and this fedmeta reads "
                f"format {FORMAT}. Upgrade fedmeta."
            )
        heading = ("format", "document", "guarantee")
        fields = {key: each for key, each in document.items() if key not in heading}
        try:
            TypeAdapter(cls).validate_json(json.dumps(fields), strict=True)
            model = cls(**fields)
            model._check()
        except ValidationError as error:
            name, *_ = *error.errors()[0]["loc"], "a field"
            fault = f"'{name}' is not as a release writes it."
            raise PrivacyError(f"{source} is damaged: {fault} Get a new copy.") from None
        except (LookupError, TypeError, ValueError) as error:
            raise PrivacyError(f"{source} is damaged: {printable(error)} Get a new copy.") from None
        return model

    def _check(self) -> None:
        checks.one_of("kind", self.kind, _KINDS)
        checks.one_of("protects", self.protects, ("rows", "labels"))
        checks.positive("epsilon", self.epsilon)
        checks.share("delta", self.delta, zero=True)
        count = checks.whole("The number of columns", len(self.bounds_X[0]), 1, MOST_COLUMNS)
        Box.of("bounds_X", self.bounds_X, count)
        if self.kind not in (*DENSITIES, "svm"):
            Box.of("bounds_y", self.bounds_y)
        if self.kind in LINEAR:
            size, fits = count + 1, True
        elif self.kind == "histogram":
            size, fits = checks.whole("bins", self.settings["bins"], 1, MOST_BINS), count == 1
        else:
            size = 2 * len(self.frequencies)
            fits = floats("frequencies", self.frequencies).shape[1:] == (count,)
        if not (
            fits
            and np.shape(self.bounds_X) == (2, count)
            and len(column("weights", self.weights)) == size
            and (self.classes is not None) == (self.kind == "svm")
            and (self.columns is None or len(self.columns) == count)
        ):
            raise PrivacyError("its parts do not fit together.")


def load(path: str | os.PathLike[str]) -> ReleasedModel:
    """Open a saved model. The file is plain JSON, and need not be trusted."""
    with (named := user_path(os.fspath(path))).open("rb") as file:
        content = file.read(_MOST_BYTES)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    return ReleasedModel.from_document(document, printable(named))
