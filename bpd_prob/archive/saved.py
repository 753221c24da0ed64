"""The content of a model file, which predicts before any estimator has been made from it.

Estimators inherit from scikit-learn, whose import takes longer than most predictions. Fitted models
do not, and nothing that they import does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from bpd_models.predictive import Predictive
from bpd_prob.archive import manifest, records, registry
from bpd_prob.archive.errors import ModelFileError
from bpd_prob.data import Bags
from bpd_prob.estimators.fitted import FittedModel


@dataclass(frozen=True, eq=False)
class SavedModel:
    """An estimator's record: its `tag` in the registry, and its arguments and attributes."""

    tag: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, tag: str, fields: dict[str, Any]) -> Self:
        """From a record of any version, which is refused unless it is an estimator's."""
        saved = cls(*records.upgrade(tag, fields))
        if not registry.CLASSES[saved.tag].startswith("bpd_prob:"):
            raise ModelFileError(manifest.NOT_A_MODEL)
        return saved

    def estimator(self) -> Any:
        return records.build(self.tag, self.fields)

    @property
    def name(self) -> str:
        """The name of the estimator's class."""
        return registry.CLASSES[self.tag].rpartition(":")[2]

    @property
    def fitted(self) -> FittedModel:
        if "fitted_" not in self.fields[records.ATTRIBUTES]:
            raise ModelFileError(f"this {self.name} was saved before it had been fitted")
        return self.fields[records.ATTRIBUTES]["fitted_"]

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments that the training data were read with."""
        return self.fields[records.ATTRIBUTES].get("reading_", {})

    @property
    def takes_bags(self) -> bool:
        return self.fitted.takes_bags

    @property
    def target(self) -> Any:
        """The estimator's own target."""
        return self.fields.get("target", "train")

    def predict_dist(
        self, X: Bags | pd.DataFrame, target: Any, device: str, **options: Any
    ) -> Predictive:
        """The estimator's `predict_dist`, for inputs as the readers give them."""
        target = self.target if target is None else target
        return self._ready_for(X).predict(X, _ids(X), target, device, **options)

    def predict_under(self, X: Bags | pd.DataFrame, device: str) -> Callable[[Any], Predictive]:
        """A function from a target to the predictions, which reads the inputs only once."""
        return self._ready_for(X).predict_under(X, _ids(X), device)

    def _ready_for(self, X: Bags | pd.DataFrame) -> FittedModel:
        """The model under the estimator's present bounds, after its notices on odd inputs."""
        model, fields = self.fitted, self.fields
        if "bounds" in fields:
            limits = fields["bounds"], fields["label_scale"]
            model = replace(model, target=model.target.restated(*limits))
        if model.training_range is not None:
            model.training_range.give_notice(X)
        return model


def _ids(X: Bags | pd.DataFrame) -> pd.Index:
    return X.ids if isinstance(X, Bags) else X.index
