"""`bpd fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bpd_prob.cli.flags import Columns, Data, Engine, Reading, Settings, Split, flag, given
from bpd_prob.cli.inputs import Input
from bpd_prob.cli.messages import with_flags
from bpd_prob.cli.models import ENGINE_HELP, MODEL_HELP, build_model
from bpd_prob.cli.outputs import check_output

ModelName = Annotated[str | None, typer.Option(help=MODEL_HELP)]
Inference = Annotated[str | None, typer.Option(help=ENGINE_HELP)]


def fit(
    data: Data,
    columns: Columns,
    settings: Settings,
    split: Split,
    reading: Reading,
    engine: Engine,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file.")] = Path(
        "model.bpd"
    ),
    model: ModelName = None,
    inference: Inference = None,
) -> None:
    """Fit a model, print its summary and save it.

    The default is BagRegressor with --bag, and DebiasedRegressor without.
    """
    check_output(output, data, columns.labels)
    source = Input(data, columns, reading)
    estimator = build_model(model, inference, bool(columns.bag), settings, engine)
    if folds := given(split):
        if "cv" not in estimator.get_params(deep=False):
            kind, flags = type(estimator).__name__, " or ".join(map(flag, folds))
            raise ValueError(f"{kind} holds no rows out, so has no {flags}: see bpd evaluate")
        estimator.set_params(cv=split.cv)
    with source.connected():
        X, y, groups = source.labelled(split.groups)
        estimator.fit(X, y, **({} if groups is None else {"groups": groups}))
    estimator.reading_ = source.memory
    estimator.save(output)
    print(f"{_summary(estimator)}\n\nSaved the model to {output}")


def _summary(estimator: Any) -> str:
    """The summary, with advice that names flags, and a line on the choice of target."""
    from bpd_prob.estimators.debiased.tradeoff import ADVICE
    from bpd_prob.summary import Summary

    summary = estimator.summary()
    sections = dict(summary.sections)
    sections.setdefault("Which target", [f"{ADVICE} bpd evaluate measures both."])
    for heading, section in sections.items():
        if isinstance(section, list):
            sections[heading] = [with_flags(line) for line in section]
        elif isinstance(section, dict):
            sections[heading] = {name: with_flags(text) for name, text in section.items()}
    return str(Summary(summary.title, sections))
