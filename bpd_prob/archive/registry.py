"""The classes that a model file can hold, under tags that never change.

To rename or move a class, edit its line. To change its fields or their meaning, raise the version
in its tag, and add a step to `UPGRADES` that turns the old version's fields into the new ones:

    UPGRADES = {"landmarks/1": lambda fields: fields | {"jitter": 0.0}}

Classes are given by name, so that loading a file imports only what that file needs.
"""

from collections.abc import Callable
from typing import Any

from bpd_prob.archive import upgrades

CLASSES = {
    # Estimators.
    "aggregate-regressor/1": "bpd_prob:AggregateRegressor",
    "bag-regressor/1": "bpd_prob:BagRegressor",
    "bayesian-pd/1": "bpd_prob:BayesianPD",
    "bdr/1": "bpd_prob:BDR",
    "blr/1": "bpd_prob:BLR",
    "debiased-regressor/2": "bpd_prob:DebiasedRegressor",
    "model-regressor/1": "bpd_prob:ModelRegressor",
    "rbf-network/1": "bpd_prob:RBFNetwork",
    "shrinkage/1": "bpd_prob:Shrinkage",
    # Fitted models.
    "fitted-bayesian-pd/1": "bpd_prob.estimators.bayesian_pd.fitted:FittedBayesianPD",
    "fitted-blr/1": "bpd_prob.estimators.fitted_embedding:FittedBLR",
    "fitted-rbf-network/1": "bpd_prob.estimators.fitted_embedding:FittedRBFNetwork",
    "fitted-shrinkage/1": "bpd_prob.estimators.fitted_embedding:FittedShrinkage",
    "training-data/1": "bpd_prob.estimators.fitted:TrainingData",
    "bag-range/2": "bpd_prob.estimators.training_range:BagRange",
    "feature-range/1": "bpd_prob.estimators.training_range:FeatureRange",
    "table-range/1": "bpd_prob.estimators.training_range:TableRange",
    "column-statistics/1": "bpd_prob.estimators.input_statistics:ColumnStatistics",
    "input-profile/1": "bpd_prob.estimators.input_profile:InputProfile",
    "input-statistics/1": "bpd_prob.estimators.input_statistics:InputStatistics",
    # Labels and their priors.
    "atoms/1": "bpd_models.priors:Atoms",
    "binned/1": "bpd_models.priors:Binned",
    "empirical/1": "bpd_models.priors:Empirical",
    "gaussian-mixture/1": "bpd_models.priors:GaussianMixture",
    "independent/1": "bpd_models.priors:Independent",
    "label-grid/1": "bpd_models.likelihoods.boxes:Grid",
    "label-summary/1": "bpd_models.labels:LabelSummary",
    "shift/2": "bpd_prob.shift:Shift",
    "simplex/1": "bpd_models.likelihoods.joint:Simplex",
    "target/1": "bpd_models.targets:Target",
    "uniform/1": "bpd_models.priors:Uniform",
    # Columns, features and embeddings.
    "bag-embedding/1": "bpd_prob.estimators.bag_embedding:BagEmbedding",
    "covariates/1": "bpd_prob.embedding.pipeline:Covariates",
    "design/1": "bpd_prob.embedding.design:Design",
    "double-sum/1": "bpd_models.features.landmarks:DoubleSum",
    "embedder/1": "bpd_prob.embedding.embeddings:Embedder",
    "embedding-posterior/1": "bpd_models.shrinkage.posterior:EmbeddingPosterior",
    "encoder/1": "bpd_prob.embedding.pipeline:Encoder",
    "feature-map/1": "bpd_prob.estimators.bayesian_pd.fitted:FeatureMap",
    "landmarks/1": "bpd_models.features.landmarks:Landmarks",
    "leaves/1": "bpd_models.features.leaves:Leaves",
    "marginal/1": "bpd_models.features.additive:Marginal",
    "notation/1": "bpd_prob.data.notation:Notation",
    "sample-features/1": "bpd_prob.embedding.embeddings:SampleFeatures",
    "schema/2": "bpd_prob.data:Schema",
    "standardiser/1": "bpd_prob.data:Standardiser",
    # Linear models.
    "basis/1": "bpd_models.basis:Basis",
    "initial-fit/1": "bpd_models.initial_fit:InitialFit",
    "linear-priors/1": "bpd_models.programs.linear:LinearPriors",
    "ridge/1": "bpd_models.ridge:Ridge",
    "row-space/1": "bpd_models.basis:RowSpace",
    # Aggregate labels.
    "aggregate-priors/1": "bpd_models.programs.aggregate:AggregatePriors",
    "aggregate-variation/1": "bpd_prob.estimators.aggregate.description:Variation",
    "area-context/1": "bpd_prob.estimators.aggregate.design:Context",
    "area-design/1": "bpd_prob.estimators.aggregate.design:AreaDesign",
    "area-effects/1": "bpd_prob.estimators.aggregate.design:AreaEffects",
    "fitted-aggregate/1": "bpd_prob.estimators.aggregate.fitted:FittedAggregate",
    "normal-aggregate/1": "bpd_prob.estimators.aggregate.normal:NormalAggregate",
    "outcome-family/1": "bpd_models.programs.aggregate:OutcomeFamily",
    "outcome-model/1": "bpd_prob.estimators.aggregate.outcomes:OutcomeModel",
    "person-cells/1": "bpd_prob.estimators.aggregate.design:PersonCells",
    "person-features/1": "bpd_prob.estimators.aggregate.design:PersonFeatures",
    # A user's own function.
    "fitted-function/1": "bpd_prob.estimators.own_model.fitted:FittedFunction",
    "function-features/1": "bpd_prob.estimators.own_model.features:Features",
    "model-function/1": "bpd_prob.estimators.own_model.function:ModelFunction",
    # Inference.
    "diagnostics/1": "bpd_inference:Diagnostics",
    "laplace/1": "bpd_inference:Laplace",
    "map/1": "bpd_inference:MAP",
    "nuts/1": "bpd_inference:NUTS",
    "posterior/1": "bpd_inference:Posterior",
    "svi/1": "bpd_inference:SVI",
    # The score model and its first stages.
    "bag-expert/1": "bpd_prob.estimators.score.bag_scorer:BagExpert",
    "bag-scorer/1": "bpd_prob.estimators.score.bag_scorer:BagScorer",
    "boosted-trees/1": "bpd_models.features.boosting:BoostedTrees",
    "boosting/2": "bpd_prob.estimators.score.default_learners:Boosting",
    "default-scorer/1": "bpd_prob.estimators.score.table_scorer:DefaultScorer",
    "distance/1": "bpd_prob.estimators.score.distance:Distance",
    "distance-noise/1": "bpd_prob.estimators.score.stack:DistanceNoise",
    "fitted-bag-regressor/1": "bpd_prob.estimators.score.fitted_bags:FittedBagRegressor",
    "fitted-debiased-regressor/1": "bpd_prob.estimators.score.fitted_table:FittedDebiasedRegressor",
    "forest/1": "bpd_models.features.forest:Forest",
    "hurdle/1": "bpd_prob.estimators.score.heads:Hurdle",
    "kernel-columns/1": "bpd_prob.estimators.score.default_learners:KernelColumns",
    "kernel-ridges/1": "bpd_prob.estimators.score.default_learners:KernelRidges",
    "label-link/1": "bpd_prob.estimators.score.default_learners:LabelLink",
    "layer/1": "bpd_models.features.layer:Layer",
    "level-expert/1": "bpd_prob.estimators.score.bag_scorer:LevelExpert",
    "ridge-expert/1": "bpd_prob.estimators.score.experts:RidgeExpert",
    "score-design/2": "bpd_models.score_design:ScoreDesign",
    "score-head/3": "bpd_prob.estimators.score.heads:Head",
    "size-noise/1": "bpd_prob.estimators.score.stack:SizeNoise",
    "stack/3": "bpd_prob.estimators.score.stack:Stack",
    "tame-scale/1": "bpd_models.tame:TameScale",
    "wrapping-scorer/1": "bpd_prob.estimators.score.table_scorer:WrappingScorer",
    # The score models of format 1, which can be saved again.
    "format1-bag-head/1": "bpd_prob.archive.format1.bags:BagHead",
    "format1-bags/1": "bpd_prob.archive.format1.bags:Format1Bags",
    "format1-blr/1": "bpd_prob.archive.format1.linear:Format1BLR",
    "format1-boosting/1": "bpd_prob.archive.format1.learners:StoredBoosting",
    "format1-evidence/1": "bpd_prob.archive.format1.likelihood:WarpedEvidence",
    "format1-forest-expert/1": "bpd_prob.archive.format1.learners:StoredForest",
    "format1-kernel-expert/1": "bpd_prob.archive.format1.learners:StoredKernelRidge",
    "format1-linear-expert/1": "bpd_prob.archive.format1.learners:StoredRidge",
    "format1-table/1": "bpd_prob.archive.format1.table:Format1Table",
    "format1-trees/1": "bpd_prob.archive.format1.learners:StoredTrees",
}

UPGRADES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "bag-range/1": lambda fields: fields | {"values": None, "usual_unseen": 0.1},
    "boosting/1": lambda fields: {"level_values": fields.pop("level_means"), **fields},
    "debiased-regressor/1": lambda fields: fields | {"shares": False},
    "schema/1": upgrades.schema,
    "score-design/1": upgrades.score_design,
    "score-head/1": lambda fields: fields | {"hurdle": None},
    "score-head/2": lambda fields: fields | {"distance": None},
    "stack/2": upgrades.stack_without_distance,
    "stack/1": upgrades.stack,
    "shift/1": lambda fields: fields | {"assumption": "untested", "misfits": ()},
}
"""For a tag "name/N" that is no longer written, the step from its fields to those of "name/N+1"."""
