"""The commands that use a saved model: `bpd predict`, `bpd subgroups` and `bpd report`."""

import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bpd_prob as bp
from bpd_prob.cli.flags import (
    DEFAULT_FOLDS,
    ColumnFlags,
    Data,
    ExampleFlags,
    Json,
    Level,
    LoadingFlags,
    ModelFile,
    Names,
    ReadingFlags,
    items,
)
from bpd_prob.cli.inputs import Input
from bpd_prob.cli.models import is_balanced_by_default
from bpd_prob.cli.output import as_json, check_output, print_json, print_tables, tell

if TYPE_CHECKING:
    import pandas as pd

    from bpd_prob.archive import SavedModel

_FLAGS = {
    "at_bound": "pile up at an end of the training range; to go past it, fit with --bounds",
    "far": "are for inputs far from the training data; do not trust them",
}
_TARGETS = ("train", "balanced", "estimated")
_TARGET_HELP = "train, balanced, or estimated from this file's features. By default, the model's."
_GROUPS_HELP = "For the aggregate model, each area's higher level. By default, that of the fit."
Groups = Annotated[str | None, typer.Option(metavar="COLUMN", help=_GROUPS_HELP)]


@dataclass(frozen=True)
class ModelAndData:
    """The arguments of every command that uses a saved model on a data file."""

    model: ModelFile
    data: Data
    columns: ColumnFlags
    reading: ReadingFlags
    loading: LoadingFlags

    def check_output(self, path: Path) -> None:
        check_output(path, self.model, self.data, self.columns.labels)

    def open(self, labelled: bool = False) -> tuple["SavedModel", Input]:
        from bpd_models.backend import torch_device
        from bpd_prob.archive import read

        torch_device(self.loading.device, work=0)
        saved = read(self.model, trusted=items(self.loading.trusted))
        return saved, Input.for_model(saved, self.data, self.columns, self.reading, labelled)

    def estimator(self, saved: "SavedModel") -> Any:
        # The device that it was fitted on need not exist here.
        return saved.estimator().set_params(device=self.loading.device)


def predict(
    files: ModelAndData,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .csv, .tsv, .parquet or .xlsx file, else stdout."),
    ] = None,
    target: Annotated[str | None, typer.Option(help=_TARGET_HELP)] = None,
    level: Level = 0.9,
    id: Annotated[Names, typer.Option(metavar="COLUMN", help="What names each prediction.")] = None,
    keep: Annotated[Names, typer.Option(metavar="COLUMN", help="Copy to the output.")] = None,
    groups: Groups = None,
) -> None:
    """Predict each row or bag of a file, in order.

    The model file knows its key, weight, feature and covariate columns, so they need no flags.
    If the target is balanced only by default, train_mean, train_lower and train_upper give the
    prediction for labels that are distributed as in training.
    """
    from bpd_prob.io.writing import check_table_name, write_table

    if output:
        files.check_output(output)
        check_table_name(output)
    if files.columns.label:
        raise ValueError("predictions need no --label: --keep copies a column to the output")
    if target not in (None, *_TARGETS):
        raise ValueError(f"--target is one of {', '.join(_TARGETS)}, not {target!r}")
    saved, source = files.open()
    with source.connected():
        X, _ = source.read(saved)
        first = _identify(source, X, source.names(id))
        last = _copy(source, X, source.names(keep), "--keep")
        prior = _estimate(files.estimator(saved), X) if target == "estimated" else target
        options = _higher_level(saved, source, X, groups)
        device = files.loading.device
        if target is None and is_balanced_by_default(saved.target, saved.reading):
            predictions = _under_both_targets(saved, X, device, level)
        else:
            predictions = saved.predict_dist(X, prior, device, **options).to_frame(level)
    write_table(_side_by_side(first, predictions, last), output or sys.stdout)
    for name, meaning in _FLAGS.items():
        if count := int(predictions[name].sum()):
            tell(f"Notice: {count:,} of {len(X):,} predictions (column {name}) {meaning}")
    if output:
        tell(f"Wrote {len(X):,} rows of predictions to {output}")


def _under_both_targets(
    saved: "SavedModel", X: "bp.Bags | pd.DataFrame", device: str, level: float
) -> "pd.DataFrame":
    """The balanced predictions, and then each label's mean and interval under "train"."""
    under, columns = saved.predict_under(X, device), {}
    for name, values in under("train").to_frame(level).items():
        label, joint, part = str(name).rpartition("_")
        if part in ("mean", "lower", "upper"):
            columns[f"{label}{joint}train_{part}"] = values.to_numpy()
    return under("balanced").to_frame(level).assign(**columns)


def subgroups(
    files: ModelAndData,
    by: Annotated[list[str], typer.Option(metavar="COLUMN", help="The features to split by.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file for each area's subgroups.")
    ] = None,
    condition: Annotated[
        bool, typer.Option(help="Add up to the areas' labels, if the data have them.")
    ] = True,
    groups: Groups = None,
    level: Level = 0.9,
    json: Json = False,
) -> None:
    """Estimate the outcome of each group of people, over all areas and within each.

    It prints the pooled estimates, and -o writes those of each area.
    """
    from bpd_prob.io.writing import check_table_name, write_table

    if output:
        files.check_output(output)
        check_table_name(output)
    saved, source = files.open(labelled=True)
    estimator = files.estimator(saved)
    if not hasattr(estimator, "predict_subgroups"):
        raise ValueError(f"{saved.name} has no subgroups: fit with --model aggregate")
    with source.connected():
        has_labels = files.columns.label or source.has(list(estimator.labels_.names))
        known = condition and bool(has_labels)
        X, y = source.read(saved) if known else source.read(saved, label=None)
        names = source.names(by)
        found = estimator.predict_subgroups(X, names, y, **_higher_level(saved, source, X, groups))
        pooled = found.pooled_frame(names, level)
        if output:
            areas = found.to_frame(level)
            write_table(_side_by_side(areas.index.to_frame(), areas, areas[[]]), output)
    note = f"The estimates {'add up to' if known else 'do not use'} the areas' known labels."
    if json:
        rows = as_json(pooled.reset_index())["rows"].values()
        print_json({"level": level, "conditioned": known, "pooled": list(rows)})
    else:
        heading = f"Pooled over {len(X):,} areas, with {level:.0%} intervals"
        print_tables({heading: pooled}, [note])
    if output:
        tell(f"Wrote {len(areas):,} rows of subgroups to {output}")


def _higher_level(saved: "SavedModel", source: Input, X: Any, column: str | None) -> dict[str, Any]:
    """`groups=` for the one kind of model whose predictions depend on it."""
    if "groups" not in inspect.signature(saved.fitted.predict).parameters:
        if column:
            raise ValueError(f"{saved.name} predicts without --groups: leave it out")
        return {}
    column = saved.reading.get("groups") if column is None else column
    return {"groups": source.groups(X, column)} if column else {}


def _estimate(estimator: Any, X: Any) -> Any:
    shift = bp.estimate_shift(estimator, X)
    tell(f"Target: {shift!r}")
    return shift


def _identify(source: Input, X: Any, names: list[str]) -> "pd.DataFrame":
    if names:
        return _copy(source, X, names, "--id")
    return (X.ids if source.columns.bag else X.index.rename("id")).to_frame()


def _copy(source: Input, X: Any, names: list[str], role: str) -> "pd.DataFrame":
    import pandas as pd

    return source.beside(X, names, role) if names else pd.DataFrame(index=range(len(X)))


def _side_by_side(
    first: "pd.DataFrame", predictions: "pd.DataFrame", last: "pd.DataFrame"
) -> "pd.DataFrame":
    """A copied column that is named like a prediction's gets the suffix `_input`."""
    import pandas as pd

    clashes = {name: f"{name}_input" for name in predictions}
    last = last.drop(columns=first.columns, errors="ignore")
    parts = first.rename(columns=clashes), predictions, last.rename(columns=clashes)
    return pd.concat([part.reset_index(drop=True) for part in parts], axis=1)


def report(
    files: ModelAndData,
    examples: ExampleFlags,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file.")] = Path(
        "report.html"
    ),
    cv: Annotated[
        int, typer.Option(min=0, help="Folds, if these are the training rows. 0 skips the refits.")
    ] = DEFAULT_FOLDS,
    title: Annotated[str | None, typer.Option(help="The page's heading.")] = None,
) -> None:
    """Write a model's report on labelled data, as one HTML file.

    New data are its test set. Its own training data are recognised, and cross-validated.
    """
    files.check_output(output)
    saved, source = files.open(labelled=True)
    with source.connected():
        X, y, beside = source.labelled(examples, saved)
        estimator = files.estimator(saved)
        bp.report(estimator, X, y, output, cv=cv or None, title=title, **beside)
    print(f"Wrote the report to {output}")
