"""What each term and constant of the score model, and of both first stages, is worth.

    python benchmarks/ablation.py --data DIR [--only TEXT]

Each line changes one thing. Cells are the change in held-out NLL under the training prior, ± its
standard error over the test examples, so a positive number says that the default is better. For
tables the change in balanced MAE is given too. "Label kinds" are the calibration benchmark's, with
10, 30 and 1,000 examples, and labels with two modes. NLL cannot see the power-law tail, without
which nearly exact labels get standard deviations thousands of times too large: a test holds that.
Each data set has one split, two thirds to train.
"""

import argparse
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import calibration
import numpy as np
import pandas as pd
import real_tables
from harness import header, row

import bpd_prob as bp
from bpd_models import score_design as score
from bpd_models import tame
from bpd_models.features import layer
from bpd_prob.estimators.score import (
    bag_regressor,
    bag_scorer,
    debiased,
    default_learners,
    experts,
    heads,
    stack,
    table_scorer,
)

REAL_BAGS = ("aircraft_seats", "chem97_schools", "galaxy_groups", "radon_counties", "musk1")


def without_term(name):
    return patch.dict(score.TERMS, {k: v for k, v in score.TERMS.items() if k != name}, clear=True)


def without_covariate(name):
    terms = {
        k: term._replace(covariates=tuple(c for c in term.covariates if name not in c))
        for k, term in score.TERMS.items()
    }
    kept = {k: v for k, v in terms.items() if set(v.covariates) - {"chance"}}
    return patch.dict(score.TERMS, kept, clear=True)


def wider_priors(factor):
    return patch.dict(
        score.TERMS, {k: v._replace(sd=factor * v.sd) for k, v in score.TERMS.items()}
    )


def constant(module, name, value):
    return patch.object(module, name, value)


SECOND_STAGE = {
    **{f'Without the term "{name}"': without_term(name) for name in score.TERMS},
    **{
        f"Without the {name} covariates": without_covariate(name)
        for name in ("error", "size", "score")
    },
    "Priors half as wide": wider_priors(0.5),
    "Priors twice as wide": wider_priors(2.0),
    "Statistics that never level off": constant(score, "_REACH", 1e4),
    "Flat evidence beyond the labels": constant(
        score.ScoreDesign, "_continuation", lambda _, z: 0 * z
    ),
    "Label terms centred on zero": constant(score, "_MOST_UNDONE", 0.0),
    "Full trust beyond the labels": constant(score, "_HALF_TRUST", 0),
    "No cells around the score": constant(score, "_OWN_CUTS", np.empty(0)),
    "6 common cells, not 16": constant(score, "_COMMON_CELLS", 6),
    "3 label knots, not 6": constant(score, "_LABEL_KNOTS", 3),
    "2 score knots, not 4": constant(score, "_SCORE_KNOTS", 2),
    "One error size for all rows": constant(stack, "_EQUAL_ERRORS", 1e9),
    "An unpenalised error model": constant(stack, "_EQUAL_ERRORS", 1e-2),
    "No test for signal": constant(stack, "_strength", lambda *_: 1.0),
    "Never the tame scale": constant(tame, "_GAIN", 0.0),
    "Always the tame scale": constant(heads, "_OWN_SCALE_ODDS", (-1e9, -1e9)),
    "No learner for a hurdle": constant(heads.Hurdle, "fit", lambda *_: None),
}
# These take the estimator's arguments, or a patch.
FIRST_STAGES = {
    "tables": {
        "Boosting from zero": constant(table_scorer, "_KERNEL_SHARE", 0.0),
        "Boosting from the whole kernel ridge": constant(table_scorer, "_KERNEL_SHARE", 1.0),
        "No transformation of the label": constant(default_learners, "_MOST_KNOTS", 2),
        "No closer fit where most rows are copies": constant(
            table_scorer, "_repeat", lambda weights: False
        ),
        "The plain mean of the fold models": constant(
            table_scorer, "_centre", lambda each: each.mean(axis=0)
        ),
        "Three folds, not five": {"cv": 3},
        "100 anchors, not 400": constant(layer, "ANCHORS", 100),
    },
    "bags": {
        "Without the additive embedding": {"embedding": ["joint", "leaves"]},
        "Without the joint embedding": {"embedding": ["additive", "leaves"]},
        "Without the leaves": {"embedding": ["additive", "joint"]},
        "Without the layers and the forest": {"nonlinear": False},
        "Without bag size as a covariate": {"use_bag_size": False},
        "No transformation of the label": constant(experts, "_FEWEST_TO_TRANSFORM", 10**9),
        "No weighting of bags by size": constant(stack, "_SHARES", np.array([0.0, 1e-9])),
        "Every expert kept": constant(bag_scorer, "_LEAST_SHARE", 0.0),
        "Covariates at a tenth of the weight": constant(bag_scorer, "_COVARIATE", 0.05),
        "A layer a quarter as wide": constant(layer, "_WIDTH", 0.5),
        "100 anchors, not 400": constant(layer, "ANCHORS", 100),
    },
}


def data_sets(data):
    """For each group, (inputs, labels, number of training examples), in random order."""
    rng, bags, kinds = np.random.default_rng(0), [], []
    for name in REAL_BAGS:
        X, y = bp.read_bags(data / "bags" / f"{name}.csv.gz", bag="bag", label="y")
        order = rng.permutation(len(y))
        bags.append((X[order], y.to_numpy()[order], 2 * len(y) // 3))
    for X, y in (
        bp.datasets.make_gamma_bags(1500, random_state=rng),
        bp.datasets.make_entropy_bags(900, random_state=rng),
    ):
        bags.append((X, np.asarray(y), 2 * len(y) // 3))
    for kind, (label, _) in calibration.KINDS.items():
        for n in (10, 10, 30, 30, 1000):
            y = label(rng.normal(size=n + 400))
            kinds.append((calibration.inputs("tables", kind, y, rng), y, n))
    X = rng.normal(size=(1500, 2))
    kinds.append((X, 2 * X[:, 0] + rng.choice([-1, 1], 1500) + 0.3 * rng.normal(size=1500), 1000))
    tables = [real_tables.load(name, data) for name in real_tables.TABLES]
    return {"tables": [(X, y, 2 * len(y) // 3) for X, y in tables], "bags": bags, "kinds": kinds}


class Run:
    """One fit, which can repeat its second stage alone."""

    def __init__(self, X, y, n, **options):
        is_bags = isinstance(X, bp.Bags)
        module = bag_regressor if is_bags else debiased
        estimator = bp.BagRegressor if is_bags else bp.DebiasedRegressor
        self.first_stages, self.y = {}, y[n:]

        def remembering(examples, labels, train, first_stage, at, **keywords):
            def remembered(task):
                return self.first_stages.setdefault(task.is_hurdle, first_stage(task))

            self.fit_heads = partial(heads.fit_heads, examples, labels, train, at=at, **keywords)
            return self.fit_heads(first_stage=remembered)

        with patch.object(module, "fit_heads", remembering):
            self.fit = estimator(random_state=0, **options).fit(X[:n], y[:n]).fitted_
        inputs = self.fit.scorer_inputs(X[n:], "cpu")
        self.estimates = {key: scorer(inputs) for key, (scorer, _) in self.first_stages.items()}

    def scores(self, change=lambda estimates: estimates, names=None):
        """Each test example's NLL, and the balanced MAE."""

        def first_stage(task):
            scorer, held_out = self.first_stages[task.is_hurdle]
            new = change(self.estimates[task.is_hurdle])
            return Remembered(names or scorer.names, new), change(held_out)

        stage = self.fit_heads(first_stage=first_stage)
        training = replace(self.fit.training, rows=stage.rows)
        fit = replace(self.fit, heads=stage.heads, constants=stage.constants, training=training)
        posterior = bp.Laplace(draws=48).fit(fit.program, fit.problem().data, seed=0)
        fit, new = replace(fit, posterior=posterior), heads.by_head([stage.heads[0].rows(None)])
        index = pd.RangeIndex(len(self.y))
        nll = -fit.predictive(new, index, "train").log_prob(self.y)
        errors = np.abs(fit.predictive(new, index, "balanced").median() - self.y)
        return nll, real_tables.balancing(self.y) @ errors


class Remembered(NamedTuple):
    """A scorer that has the test examples' estimates already."""

    names: tuple
    estimates: stack.Estimates

    def __call__(self, inputs):
        return self.estimates


def without_learner(run, k):
    names = run.fit.heads[0].scorer.names
    return run.scores(
        lambda estimates: estimates._replace(
            values=estimates.values[:, np.arange(len(names)) != k]
        ),
        names[:k] + names[k + 1 :],
    )


def cells(group, found, default):
    gaps = [a[0] - b[0] for a, b in zip(found, default, strict=True)]
    error = np.sqrt(sum(gap.var() / len(gap) for gap in gaps)) / len(gaps)
    nll = f"{np.mean([gap.mean() for gap in gaps]):+.3f} ± {error:.3f}"
    ratio = np.exp(np.mean([np.log(a[1] / b[1]) for a, b in zip(found, default, strict=True)]))
    return [nll, f"{ratio - 1:+.1%}"] if group == "tables" else [nll]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default="", help="run the lines whose names hold this text")
    options = parser.parse_args()
    warnings.simplefilter("ignore", bp.DataNotice)
    sets = data_sets(options.data)
    runs = {group: [Run(*each) for each in members] for group, members in sets.items()}
    default = {group: [run.scores() for run in members] for group, members in runs.items()}

    header("Second stage", "Tables", "Balanced MAE", "Bags", "Label kinds")
    for name, change in SECOND_STAGE.items():
        if options.only in name:
            with change:
                found = {group: [run.scores() for run in runs[group]] for group in runs}
            row(name, *(cell for g in runs for cell in cells(g, found[g], default[g])))

    for group, changes in FIRST_STAGES.items():
        header(f"First stage of {group}", "NLL", *["Balanced MAE"] * (group == "tables"))
        if group == "tables" and not options.only:
            for k, name in enumerate(runs[group][0].fit.heads[0].scorer.names):
                found = [without_learner(run, k) for run in runs[group]]
                row(f"Without the {name}", *cells(group, found, default[group]))
            found = [run.scores(lambda e: e._replace(error=0 * e.error)) for run in runs[group]]
            row("Without the model of errors", *cells(group, found, default[group]))
        for name, change in changes.items():
            if options.only in name:
                arguments = change if isinstance(change, dict) else {}
                with ExitStack() if arguments else change:
                    found = [Run(*each, **arguments).scores() for each in sets[group]]
                row(name, *cells(group, found, default[group]))


if __name__ == "__main__":
    main()
