"""The commands that fit models: `bpd fit`, `bpd evaluate` and `bpd compare`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import typer

import bpd_prob as bp
from bpd_prob.cli.flags import (
    DEFAULT_FOLDS,
    ColumnFlags,
    Data,
    EngineFlags,
    ExampleFlags,
    Folds,
    Json,
    Level,
    ModelFlags,
    Names,
    ReadingFlags,
    given,
    items,
)
from bpd_prob.cli.inputs import Input
from bpd_prob.cli.models import (
    ENGINE_HELP,
    MODEL_HELP,
    build_models,
    is_balanced_by_default,
    model_names,
)
from bpd_prob.cli.output import as_json, check_output, print_json, print_tables, tell, with_flags

ModelName = Annotated[str | None, typer.Option(help=MODEL_HELP)]
_TRAINING_DATA_HELP = "Also save each training example, for refits and checks in Python."
Inference = Annotated[str | None, typer.Option(help=ENGINE_HELP)]
_BOTH_TARGETS = (
    "No --target was stated, so bpd predict answers both questions.",
    "mean, lower and upper are balanced: they treat rare labels as no less likely than common "
    "ones. Use them to find rare cases. They do not average to the labels' mean.",
    "train_mean, train_lower and train_upper expect labels like those in training. Use them for "
    "forecasts, prices and totals.",
)
# A comparison is too wide for a terminal, and is printed as these tables.
_COMPARISON = {
    "Held out": ("nll", "crps", "rmse", "balanced_mae", "coverage"),
    "Leave-one-out": ("loo_nll", "pareto_k_high", "loo_given"),
    "Distance from NUTS": ("mean_shift", "sd_ratio", "prediction_shift", "prediction_sd_ratio"),
    "Fits": ("fit_seconds", "r_hat", "ess", "divergences", "verdict"),
}


@dataclass(frozen=True)
class Training:
    """The arguments of every command that fits: labelled data, and the models' settings."""

    data: Data
    columns: ColumnFlags
    settings: ModelFlags
    examples: ExampleFlags
    reading: ReadingFlags
    engine: EngineFlags

    @property
    def has_bags(self) -> bool:
        return bool(self.columns.bag)

    def models(self, names: Sequence[str], engines: Sequence[str]) -> dict[str, Any]:
        return build_models(names, engines, self.has_bags, self.settings, self.engine)

    def model(self, name: str | None, inference: str | None) -> Any:
        """One unfitted estimator, by default the recommended one."""
        names = [name or model_names(self.has_bags)[0]]
        return next(iter(self.models(names, [inference] if inference else []).values()))

    @cached_property
    def source(self) -> Input:
        return Input(self.data, self.columns, self.reading)

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
        """X, y and the other arguments of `fit`, which can be read until the block ends."""
        with self.source.connected():
            yield self.source.labelled(self.examples)

    def folds(self, cv: int | None) -> dict[str, int]:
        return {"cv": cv or DEFAULT_FOLDS, "random_state": self.settings.seed}


def fit(
    training: Training,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file.")] = Path(
        "model.bpd"
    ),
    model: ModelName = None,
    inference: Inference = None,
    cv: Folds = None,
    training_data: Annotated[
        bool, typer.Option("--training-data", help=_TRAINING_DATA_HELP)
    ] = False,
) -> None:
    """Fit a model, print its summary and save it.

    The default is BagRegressor with --bag, and DebiasedRegressor without.
    """
    from bpd_prob.data.names import present

    columns = training.columns
    check_output(output, training.data, columns.labels)
    estimator = training.model(model, inference)
    if cv is not None:
        if "cv" not in estimator.get_params(deep=False):
            kind = type(estimator).__name__
            raise ValueError(f"{kind} holds no rows out, so has no --cv: see bpd evaluate")
        estimator.set_params(cv=cv)
    with training.opened() as (X, y, beside):
        estimator.fit(X, y, **beside)
    estimator.reading_ |= {"labels_key": columns.labels_key, "groups": training.examples.groups}
    estimator.reading_ |= {k: v for k, v in given(columns).items() if k in ("upper", "event")}
    estimator.reading_["target_stated"] = training.settings.target is not None
    if missing := training.source.missing():
        labels = [*estimator.labels_.names, *items(columns.upper), *items(columns.event)]
        named = {None, *present(labels, list(missing))}
        estimator.reading_["missing"] = {n: values for n, values in missing.items() if n in named}
    estimator.save(output, training_data=training_data)
    print(f"{_summary(estimator)}\n\nSaved the model to {output}")


def _summary(estimator: Any) -> str:
    """The summary, with advice that names flags, and a line on the choice of target."""
    from bpd_prob.estimators.score.fitted_table import ADVICE
    from bpd_prob.summary import Summary

    summary = estimator.summary()
    sections = dict(summary.sections)
    if "target" in estimator.get_params(deep=False):
        sections.setdefault("Which target", [f"{ADVICE} bpd evaluate measures both."])
        if is_balanced_by_default(estimator.target, estimator.reading_):
            sections["Which target"] = [*sections["Which target"], *_BOTH_TARGETS]
    for heading, section in sections.items():
        if isinstance(section, list):
            sections[heading] = [with_flags(line) for line in section]
        elif isinstance(section, dict):
            sections[heading] = {name: with_flags(text) for name, text in section.items()}
    return str(Summary(summary.title, sections))


def evaluate(
    training: Training,
    model: ModelName = None,
    inference: Inference = None,
    cv: Folds = None,
    level: Level = 0.9,
    json: Json = False,
) -> None:
    """Cross-validate one model: its errors, its calibration, and whether debiasing helps."""
    estimator = training.model(model, inference)
    with training.opened() as (X, y, beside):
        held = bp.analysis.cross_predict(estimator, X, y, **training.folds(cv), **beside)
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
    training: Training,
    model: Annotated[Names, typer.Option(metavar="NAME,...", help=MODEL_HELP)] = None,
    inference: Annotated[Names, typer.Option(metavar="NAME,...", help=ENGINE_HELP)] = None,
    cv: Folds = None,
    level: Level = 0.9,
    json: Json = False,
) -> None:
    """Cross-validate several models, or one under several engines, on the same folds.

    The default is every model that suits the data or, given several engines, the recommended one.
    """
    from bpd_models.censoring import Censored, with_blanks

    engines = items(inference)
    names = items(model) or model_names(training.has_bags)[: 1 if len(engines) > 1 else None]
    models = training.models(names, engines)
    with training.opened() as (X, y, beside):
        if not model and isinstance(with_blanks(y), Censored):
            models = {name: each for name, each in models.items() if each.takes_censored}
        table = bp.compare(models, X, y, level=level, **training.folds(cv), **beside)
    if json:
        print_json({"split": table.attrs["split"], "level": level, **as_json(table)})
        return
    parts = {
        heading: table.filter([name + end for name in shown for end in ("", "_se")])
        for heading, shown in _COMPARISON.items()
    }
    print_tables(parts, table.notes)
