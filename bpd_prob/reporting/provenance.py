"""The parts of a report that say what was fitted, to what, and with what."""

from typing import Any, cast

import numpy as np
import pandas as pd

from bpd_prob.analysis.leave_one_out import learned_beforehand
from bpd_prob.archive import manifest
from bpd_prob.data import Bags
from bpd_prob.estimators.base import Examples
from bpd_prob.reporting.page import Block, Titled
from bpd_prob.reporting.performance import label_names
from bpd_prob.summary import Summary

_LIBRARIES = (*manifest.LIBRARIES, "pyro-ppl", "numpyro", "matplotlib")
_OWN_PART = ("Data", "Columns", "Parameters", "Inference")


def data(model: Any, summary: Summary, examples: Examples) -> list[Block]:
    given = {f"{examples.noun}s": f"{len(examples.y):,}"}
    if isinstance(examples.X, Bags):
        sizes = examples.X.sizes
        given["samples"] = f"{sizes.sum():,}"
        given["bag sizes"] = f"{sizes.min():,} to {sizes.max():,}, median {np.median(sizes):,g}"
    names, columns = label_names(model), cast(Any, summary["Columns"])
    labels = pd.DataFrame(examples.y.reshape(len(examples.y), -1)[:, : len(names)], columns=names)
    return [
        Titled("Fitted on", summary["Data"]),
        Titled("Given to this report", given),
        labels.describe().T.drop(columns="count"),
        Titled("Columns", columns.set_index("column") if "column" in columns else columns),
    ]


def held_fixed(model: Any, summary: Summary) -> list[Block]:
    sections = summary.sections.items()
    return [
        "The posterior, and so every interval, is conditional on what was settled before "
        f"inference. Learned from the labels and then held fixed: {learned_beforehand(model)}. "
        "Also fixed are the columns' encoding, any kernel landmarks, and the choices below.",
        *(
            Titled(name, section)
            for name, section in sections
            if name not in _OWN_PART and len(section)
        ),
    ]


def diagnostics(summary: Summary) -> list[Block]:
    return [summary["Inference"], Titled("Parameters, with 90% intervals", summary["Parameters"])]


def convergence(model: Any, refits: list[Any]) -> str:
    """A verdict on the fit, and on any `refits` that cross-validation made."""
    found = model.posterior_.diagnostics
    verdict = f"The {found.engine} fit {'converged' if found.converged else 'did NOT converge'}."
    failed = sum(
        not refit.posterior_.diagnostics.converged for refit in refits if refit is not model
    )
    folds = [f"{failed} of the {len(refits)} cross-validation fits did not."] * bool(failed)
    return " ".join([verdict, *found.problems, *folds])


def reproduction(model: Any) -> list[Block]:
    versions = ", ".join(map(" ".join, sorted(manifest.versions(_LIBRARIES).items())))
    return [
        {
            "seed": str(model.fitted_.seed),
            "estimator": " ".join(repr(model).split()),
            "versions": versions,
        }
    ]
