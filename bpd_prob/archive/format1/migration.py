"""The classes of format 1, by the names and fields that they had, and what each becomes today.

Objects are built from version 1 of their tags, so the registry's upgrade steps apply to them too.
"""

from collections.abc import Callable
from types import SimpleNamespace as Record
from typing import Any

import numpy as np

from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.format1 import estimators
from bpd_prob.archive.format1.learners import (
    StoredBoosting,
    StoredForest,
    StoredKernelRidge,
    StoredRidge,
    StoredTrees,
)
from bpd_prob.archive.format1.likelihood import WarpedEvidence
from bpd_prob.archive.records import build, require_fields


def migrate(name: str, fields: dict[str, Any]) -> Any:
    """Today's object for a stored instance, whose own parts have been migrated already."""
    if name in estimators.ESTIMATORS:
        return estimators.migrate(name, fields)
    if name not in _CLASSES:
        raise ModelFileError(f"it names {name}, which is not a model class of bpd-prob")
    expected, step = _CLASSES[name]
    require_fields(name, fields, expected.split())
    return step(Record(**fields))


def _as(tag: str, **added: Any) -> Callable[[Record], Any]:
    """The step for a class that has kept its fields, and may have gained the `added` ones."""
    return lambda old: build(tag, vars(old) | added)


def _kept(old: Record) -> Record:
    """The step for a record that is only read by the step of whatever holds it."""
    return old


def _label_summary(old: Record) -> Any:
    kept = {name: value for name, value in vars(old).items() if name != "isolated"}
    return build("label-summary/1", kept | {"levels": ()})


def _ridge(old: Record) -> Any:
    kept = {name: value for name, value in vars(old).items() if name != "log_evidence"}
    return build("ridge/1", kept | {"log_marginal_likelihood": old.log_evidence})


def _table_range(old: Record) -> Any:
    return build("table-range/1", {"schema": old.schema, "features": old.fences, "values": None})


def _bag_range(old: Record) -> Any:
    kept = {"features" if name == "fences" else name: value for name, value in vars(old).items()}
    return build("bag-range/1", kept | {"sizes": None, "size_model": None})


def _forest(old: Record) -> StoredForest:
    no_blanks = np.zeros(len(old.cuts), bool)
    return StoredForest(
        StoredTrees(old.roots, old.columns, old.cuts, no_blanks, old.children, old.values)
    )


def _boosting(old: Record) -> StoredBoosting:
    start, tables = old.trees_
    trees = StoredTrees.from_histogram_boosting(tables)
    shift = old.shift_ + old.scale_ * start
    return StoredBoosting(old.schema, old.filled_, trees, shift, old.scale_)


def _kernel_ridge(old: Record) -> StoredKernelRidge:
    return StoredKernelRidge(old.design.gains, old.weights, old.intercept, **vars(old.layer))


def _evidence(old: Record) -> WarpedEvidence:
    warp = old.warp
    return WarpedEvidence(warp.knots, warp.softness, old.family.k, old.edges, old.log_density)


# fmt: off
_CLASSES: dict[str, tuple[str, Callable[[Record], Any]]] = {
    "bpd_inference.diagnostics.Diagnostics": (
        "engine problems r_hat ess divergences ess_tail log_evidence elbo iterations notes",
        _as("diagnostics/1")),
    "bpd_inference.laplace.Laplace": ("draws max_iterations", _as("laplace/1")),
    "bpd_inference.map.MAP": ("max_iterations", _as("map/1")),
    "bpd_inference.nuts.NUTS": (
        "draws warmup chains target_accept max_tree_depth dense_mass", _as("nuts/1")),
    "bpd_inference.posterior.Posterior": ("draws diagnostics sample_stats", _as("posterior/1")),
    "bpd_inference.svi.SVI": ("draws max_steps learning_rate", _as("svi/1")),

    "bpd_models.basis.Basis": ("centre vectors values", _as("basis/1")),
    "bpd_models.embedding.additive.Marginal": ("knots scores functions", _as("marginal/1")),
    "bpd_models.embedding.double_sum.DoubleSum": ("samples offsets shares", _as("double-sum/1")),
    "bpd_models.embedding.forest.Forest": ("roots columns cuts children values", _forest),
    "bpd_models.embedding.landmarks.Landmarks": (
        "points length_scale kernel state", _as("landmarks/1")),
    "bpd_models.embedding.layer.Layer": ("anchors stretch", _kept),
    "bpd_models.embedding.leaves.Leaves": ("columns cuts common", _as("leaves/1")),
    "bpd_models.likelihoods.boxes.Grid": ("edges log_density", _as("label-grid/1")),
    "bpd_models.likelihoods.families.Huber": ("k", _kept),
    "bpd_models.likelihoods.joint.Simplex": ("shift scale total rest", _as("simplex/1")),
    "bpd_models.likelihoods.score.Evidence": ("warp family edges log_density", _evidence),
    "bpd_models.likelihoods.score.Warp": ("knots softness", _kept),
    "bpd_models.pilot.Pilot": ("ridge noise score", _as("initial-fit/1")),
    "bpd_models.priors.binned.Binned": (
        "edges log_density bounds extent",
        _as("binned/1", atoms=None, count=None, limits=None, stated_edges=None)),
    "bpd_models.priors.empirical.Empirical": ("values weights smooth", _as("empirical/1")),
    "bpd_models.priors.independent.Independent": ("marginals", _as("independent/1")),
    "bpd_models.priors.mixture.GaussianMixture": (
        "weights means covariances bounds extent variances axes",
        _as("gaussian-mixture/1", atoms=None, count=None, limits=None)),
    "bpd_models.priors.uniform.Uniform": ("low high", _as("uniform/1")),
    "bpd_models.programs.linear.LinearPriors": (
        "intercept_mean intercept_std noise_scale weight_scale_median noise weight_scale",
        _as("linear-priors/1", least_weight_scale=None)),
    "bpd_models.ridge.Ridge": (
        "basis total_precision intercept weights noise weight_scale log_evidence", _ridge),
    "bpd_models.shrinkage.posterior.EmbeddingPosterior": (
        "landmark_mean representer_mean directions spectrum loadings",
        _as("embedding-posterior/1")),

    "bpd_prob.data.schema.Schema": (
        "columns kinds categories pooled left_out", _as("schema/1", complete=())),
    "bpd_prob.data.standardiser.Standardiser": (
        "centre factor had_blanks", _as("standardiser/1", outliers=np.empty((0, 2)))),
    "bpd_prob.embedding.covariates.Covariates": (
        "encoder log_size", _as("covariates/1", size_range=(1.0, np.inf))),
    "bpd_prob.embedding.design.Design": (
        "encoder covariates landmarks representers shrinkage eta within_scale whitening "
        "covariate_scale", _as("design/1")),
    "bpd_prob.embedding.encoder.Encoder": ("schema standardiser", _as("encoder/1")),
    "bpd_prob.embedding.views.SampleFeatures": (
        "marginals landmarks leaves", _as("sample-features/1")),
    "bpd_prob.embedding.views.Viewer": ("encoder features", _as("embedder/1")),
    "bpd_prob.labels.LabelSummary": (
        "shift scale low high isolated count names", _label_summary),
    "bpd_prob.shift.result.Shift": (
        "prior train_prior edges shares train_shares means probability n_examples", _as("shift/1")),

    "bpd_prob.estimators.bag_head.Head": (
        "labels bounds train_prior stage evidence r_squared score_variance covariate_effects",
        _kept),
    "bpd_prob.estimators.bag_stage.BagStage": (
        "members doubter doubt_centre design projection centre weights typical_size ranking",
        _kept),
    "bpd_prob.estimators.bag_stage.Member": (
        "expert weight shrinkage", lambda old: (old.expert, old.weight, old.shrinkage)),
    "bpd_prob.estimators.base.Problem": ("rows constants init coords", _kept),
    "bpd_prob.estimators.bayesian_pd.features.FeatureMap": (
        "encoder landmarks kernel_scale", _as("feature-map/1", row_space=None)),
    "bpd_prob.estimators.debiased.guard.Curves": (
        "levels scores values", lambda old: (old.levels, old.scores, old.values)),
    "bpd_prob.estimators.debiased.guard.Guard": ("strength widening moves", _kept),
    "bpd_prob.estimators.debiased.inputs.NumericTerritory": (
        "schema fences", _table_range),
    "bpd_prob.estimators.debiased.learners.Boosting": (
        "schema random_state shift_ scale_ filled_ trees_", _boosting),
    "bpd_prob.estimators.debiased.stage.Doubt": ("models centre spread", _kept),
    "bpd_prob.estimators.debiased.stage.Stage": (
        "labels plain reweighted blend intercept slope r_squared doubt", _kept),
    "bpd_prob.estimators.experts.Design": ("gains", _kept),
    "bpd_prob.estimators.experts.ForestExpert": ("forest", lambda old: old.forest),
    "bpd_prob.estimators.experts.LayerExpert": ("design layer weights intercept", _kernel_ridge),
    "bpd_prob.estimators.experts.LinearExpert": (
        "design weights intercept",
        lambda old: StoredRidge(old.design.gains, old.weights, old.intercept)),
    "bpd_prob.estimators.territory.BagTerritory": (
        "schema fences small_size covariates", _bag_range),
    "bpd_prob.estimators.territory.Fences": (
        "centre below above whitening radius", _as("feature-range/1")),
    "bpd_prob.estimators.territory.TableTerritory": (
        "schema fences", _table_range),
}
# fmt: on
