"""The groups of flags that commands share. Each field has the name of the Python argument.

None means that a flag was not given, so the defaults are the library's own.
"""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

_column = partial(typer.Option, metavar="COLUMN", rich_help_panel="Columns")
_reading = partial(typer.Option, rich_help_panel="Reading")
_model = partial(typer.Option, rich_help_panel="Model")
_detail = partial(typer.Option, rich_help_panel="Model details (not every model has each)")
_engine = partial(typer.Option, rich_help_panel="Engine details")

DEFAULT_FOLDS = 5

Names = list[str] | None
Data = Annotated[
    Path, typer.Argument(help="A text, Parquet, Excel, Stata, SPSS or SAS file, or the like.")
]
ModelFile = Annotated[Path, typer.Argument(help="A file from bpd fit, or from model.save.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Level = Annotated[float, typer.Option(help="The probability inside each interval.")]
Folds = Annotated[int | None, _model("--cv", min=2, help="The number of folds.")]
Seed = Annotated[int, _model("--seed", "--random-state", min=0, help="The random seed.")]


@dataclass(frozen=True)
class ColumnFlags:
    """What each column is for."""

    label: Annotated[Names, _column(help="What to predict. Several make a vector label.")] = None
    upper: Annotated[Names, _column(help="Upper limits, where --label has the lower ones.")] = None
    event: Annotated[
        Names, _column(help="1 if --label is the time of an event, and 0 if that came later.")
    ] = None
    bag: Annotated[Names, _column(help="The key that groups rows into bags.")] = None
    features: Annotated[Names, _column(help="Use only these.")] = None
    drop: Annotated[Names, _column(help="Do not use these.")] = None
    categorical: Annotated[Names, _column(help="Numbers that are codes.")] = None
    weight: Annotated[str | None, _column(help="Survey weights of a bag's rows.")] = None
    counts: Annotated[
        Names,
        _column(help="How many samples a row stands for. For a wide table: race=black,white."),
    ] = None
    covariates: Annotated[Names, _column(help="Facts about a whole bag.")] = None
    labels: Annotated[
        Path | None, _column(metavar="FILE", help="A second table, with a row for each bag.")
    ] = None
    labels_key: Annotated[Names, _column(help="Its key, if that is not named as --bag.")] = None


@dataclass(frozen=True)
class ReadingFlags:
    """How a file is read."""

    missing: Annotated[
        Names, _reading(metavar="VALUE", help="What means no answer: 99,refused, or age=99.")
    ] = None
    encoding: Annotated[str | None, _reading(help="That of the file, such as cp1252.")] = None
    decimal: Annotated[
        str | None, _reading(metavar="MARK", help="'.' or ',', where the file does not show it.")
    ] = None
    sheet: Annotated[
        str | None, _reading(metavar="NAME", help="A workbook's sheet, if not the first.")
    ] = None
    stream: Annotated[
        bool | None, _reading(help="Reread bags for each pass. The default for large files.")
    ] = None
    scheduler: Annotated[
        str | None, _reading(metavar="ADDRESS", help="Read and embed bags on this Dask cluster.")
    ] = None


@dataclass(frozen=True)
class LoadingFlags:
    """How a model file is opened."""

    device: Annotated[str, _model(help="auto, cpu or cuda.")] = "auto"
    trusted: Annotated[
        Names, _model(metavar="TYPE", help="Allow a third-party type in the model file.")
    ] = None


@dataclass(frozen=True)
class ModelFlags:
    """The estimators' arguments."""

    target: Annotated[
        str | None, _model(help="The label prior: train (for bags) or balanced (for tables).")
    ] = None
    bounds: Annotated[
        tuple[float, float] | None,
        _model(metavar="LOW HIGH", help="The possible labels. -inf or inf leaves an end open."),
    ] = None
    label_scale: Annotated[
        str | None, _model(help="linear, or log for a balanced target that is flat in log y.")
    ] = None
    point: Annotated[str | None, _model(help="The point prediction: mean or median.")] = None
    device: Annotated[str | None, _model(help="auto, cpu or cuda.")] = None
    seed: Seed = 0

    family: Annotated[
        str | None, _detail(help="auto, normal, binomial, poisson or multinomial.")
    ] = None
    aggregate: Annotated[str | None, _detail(help="A bag's label is a mean or a sum.")] = None
    context: Annotated[
        float | None, _detail(help="How strongly area effects may follow an area's composition.")
    ] = None
    n_landmarks: Annotated[
        str | None, _detail(metavar="N", help="Kernel landmarks; none for the exact double sum.")
    ] = None
    kernel: Annotated[str | None, _detail(help="rbf or matern.")] = None
    length_scale: Annotated[
        str | None, _detail(metavar="X,...", help="One, or one for each column.")
    ] = None
    use_bag_size: Annotated[bool | None, _detail(help="Log bag size as a covariate.")] = None
    embedding: Annotated[
        str | None, _detail(metavar="NAME,...", help="auto, or some of additive, joint, leaves.")
    ] = None
    nonlinear: Annotated[bool | None, _detail(help="Allow layers over the embeddings.")] = None
    shares: Annotated[bool | None, _detail(help="The labels are parts of a whole.")] = None
    penalty: Annotated[float | None, _detail(help="The ridge penalty.")] = None
    representers: Annotated[int | None, _detail(help="Points apart from the landmarks.")] = None
    prior_mean: Annotated[str | None, _detail(help="Of embeddings: empirical or zero.")] = None
    prior_covariance: Annotated[str | None, _detail(help="estimated, rbf or convolved.")] = None
    eta: Annotated[float | None, _detail(help="A multiple of that covariance.")] = None
    within_scale: Annotated[float | None, _detail(help="A multiple of the within-bag one.")] = None
    learn: Annotated[
        str | None, _detail(metavar="NAME,...", help="Some of kernel, landmarks, representers.")
    ] = None
    method: Annotated[str | None, _detail(help="gai, bmc or bni.")] = None
    n_components: Annotated[int | None, _detail(help="Of the training prior's mixture.")] = None
    noise: Annotated[
        str | None, _detail(metavar="X,...", help="A fixed noise sd, or one for each label.")
    ] = None
    shared_noise: Annotated[bool | None, _detail(help="One noise for all labels.")] = None
    weight_scale: Annotated[float | None, _detail(help="A fixed sd of the weights.")] = None
    intercept_prior: Annotated[
        tuple[float, float] | None, _detail(metavar="MEAN SD", help="In the label's units.")
    ] = None
    noise_prior: Annotated[float | None, _detail(help="The scale of its half-normal.")] = None
    weight_scale_prior: Annotated[float | None, _detail(help="Its log-normal's median.")] = None


@dataclass(frozen=True)
class EngineFlags:
    """The engines' arguments."""

    draws: Annotated[int | None, _engine(help="Posterior draws (a chain, for NUTS).")] = None
    warmup: Annotated[int | None, _engine(help="NUTS: tuning iterations.")] = None
    chains: Annotated[int | None, _engine(help="NUTS: chains.")] = None
    target_accept: Annotated[float | None, _engine(help="NUTS: higher takes shorter steps.")] = None
    max_tree_depth: Annotated[int | None, _engine(help="NUTS: doublings a draw.")] = None
    dense_mass: Annotated[bool | None, _engine(help="NUTS: a dense mass matrix.")] = None
    max_iterations: Annotated[int | None, _engine(help="MAP and Laplace: Hessians.")] = None
    max_steps: Annotated[int | None, _engine(help="SVI: gradient steps.")] = None
    learning_rate: Annotated[float | None, _engine(help="SVI: their size.")] = None


@dataclass(frozen=True)
class ExampleFlags:
    """Columns with a value for each labelled row or bag, which are arguments of `fit`."""

    groups: Annotated[
        str | None, _column(help="Rows or bags with one value here belong together.")
    ] = None
    sample_weight: Annotated[
        str | None, _column(help="The importance of each labelled row or bag.")
    ] = None
    label_std: Annotated[
        Names, _column(help="Each label's known measurement error, or one number for all.")
    ] = None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(group: Any) -> dict[str, Any]:
    """The fields of a group that have a value."""
    return {name: value for name, value in asdict(group).items() if value is not None}


def items(values: str | list[str] | None) -> list[str]:
    """The entries of a flag that may be repeated, or list them with commas.

    >>> items(["blr, bdr", "shrinkage"])
    ['blr', 'bdr', 'shrinkage']
    """
    text = values if isinstance(values, str) else ",".join(values or ())
    return [item.strip() for item in text.split(",") if item.strip()]
