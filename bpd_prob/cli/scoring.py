"""`bpd evaluate`, `bpd compare` and `bpd report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import bpd_prob as bp
from bpd_prob.cli.fitting import Inference, ModelName
from bpd_prob.cli.flags import (
    Columns,
    Data,
    Engine,
    Json,
    Level,
    Loading,
    ModelFile,
    Names,
    Reading,
    Settings,
    Split,
    items,
)
from bpd_prob.cli.inputs import Input
from bpd_prob.cli.messages import tell
from bpd_prob.cli.models import (
    ENGINE_HELP,
    MODEL_HELP,
    build_model,
    build_models,
    load_model,
    model_names,
)
from bpd_prob.cli.outputs import check_output
from bpd_prob.cli.tables import as_json, print_json, print_tables

_FOLDS = 5
# A comparison is too wide for a terminal, and is printed as these tables.
_COMPARISON = {
    "Held out": ("nll", "crps", "rmse", "balanced_mae", "coverage"),
    "Leave-one-out": ("loo_nll", "pareto_k_high", "loo_given"),
    "Distance from NUTS": ("mean_shift", "sd_ratio", "prediction_shift", "prediction_sd_ratio"),
    "Fits": ("fit_seconds", "r_hat", "ess", "divergences", "verdict"),
}


def evaluate(
    data: Data,
    columns: Columns,
    settings: Settings,
    split: Split,
    reading: Reading,
    engine: Engine,
    model: ModelName = None,
    inference: Inference = None,
    level: Level = 0.9,
    json: Json = False,
) -> None:
    """Cross-validate one model: its errors, its calibration, and whether debiasing helps."""
    source = Input(data, columns, reading)
    estimator = build_model(model, inference, bool(columns.bag), settings, engine)
    with source.connected():
        X, y, groups = source.labelled(split.groups)
        folds = {"cv": split.cv or _FOLDS, "groups": groups, "random_state": settings.seed}
        held = bp.analysis.cross_predict(estimator, X, y, **folds)
        tables = _evaluation(held, level)
    name = type(estimator).__name__
    if json:
        head = {"model": name, "target": estimator.target, "split": held.split, "level": level}
        print_json(head | {key: as_json(table) for key, table in tables.items()})
    else:
        print(f"{name}, with the target {estimator.target!r}\n")
        print_tables({key.replace("_", " ").capitalize(): table for key, table in tables.items()})


def _evaluation(held: Any, level: float) -> dict[str, Any]:
    tables = {"metrics": held.metrics(level)}
    for by in ("prediction", *["size"] * (held.sizes is not None)):
        tables[f"calibration_by_{by}"] = held.calibration(by, level=level)
    try:
        tables["debiasing"] = held.debiasing()
    except ValueError as refusal:
        tell(f"Notice: debiasing was not measured: {refusal}")
    return tables


def compare(
    data: Data,
    columns: Columns,
    settings: Settings,
    split: Split,
    reading: Reading,
    engine: Engine,
    model: Annotated[Names, typer.Option(metavar="NAME,...", help=MODEL_HELP)] = None,
    inference: Annotated[Names, typer.Option(metavar="NAME,...", help=ENGINE_HELP)] = None,
    level: Level = 0.9,
    json: Json = False,
) -> None:
    """Cross-validate several models, or one under several engines, on the same folds.

    The default is every model that suits the data or, given several engines, the recommended one.
    """
    source, engines, for_bags = Input(data, columns, reading), items(inference), bool(columns.bag)
    names = items(model) or model_names(for_bags)[: 1 if len(engines) > 1 else None]
    models = build_models(names, engines, for_bags, settings, engine)
    with source.connected():
        X, y, groups = source.labelled(split.groups)
        folds = {"cv": split.cv or _FOLDS, "groups": groups, "random_state": settings.seed}
        table = bp.compare(models, X, y, level=level, **folds)
    if json:
        print_json({"split": table.attrs["split"], "level": level, **as_json(table)})
        return
    parts = {
        heading: table.filter([name + end for name in shown for end in ("", "_se")])
        for heading, shown in _COMPARISON.items()
    }
    print_tables(parts, table.notes)


def report(
    model: ModelFile,
    data: Data,
    columns: Columns,
    reading: Reading,
    loading: Loading,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file.")] = Path(
        "report.html"
    ),
    cv: Annotated[
        int, typer.Option(min=0, help="Folds, if these are the training rows. 0 skips the refits.")
    ] = _FOLDS,
    groups: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Keep equal values in one fold.")
    ] = None,
    title: Annotated[str | None, typer.Option(help="The page's heading.")] = None,
) -> None:
    """Write a model's report on labelled data, as one HTML file.

    New data are its test set. Its own training data are recognised, and cross-validated.
    """
    check_output(output, model, data, columns.labels)
    estimator = load_model(model, loading)
    source = Input.for_model(estimator, data, columns, reading, labelled=True)
    with source.connected():
        X, y, codes = source.labelled(groups, estimator)
        bp.report(estimator, X, y, output, cv=cv or None, groups=codes, title=title)
    print(f"Wrote the report to {output}")
