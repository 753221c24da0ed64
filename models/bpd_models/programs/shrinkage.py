"""Regression on uncertain embeddings: the program of `Shrinkage` and `BDR`.

The prior is that of the linear program. Integrating out each bag's true embedding gives

    y_i ~ Normal(ξ_i, ν_i),    ξ_i = b + α·E[μ_i(z)],    ν_i = σ² + Σ_k (Gᵀα)_k² / (1 + N_i λ_k)

in the notation of `EmbeddingPosterior`. Beside the linear program's data, whose "features" are
now E[μ_i(z)], it reads "loadings" G [d, K], "spectrum" λ [K] and each bag's "size" [n]. Where
"distinct_sizes" and each bag's "size_index" among them are given, the sum is taken once a size,
so that a gradient costs two products with the features and little else.
"""

from bpd_models.backend import Array, Data, Ops, Parameters, Program
from bpd_models.likelihoods.normal import Normal
from bpd_models.programs import linear
from bpd_models.programs.compression import compress_normal_rows
from bpd_models.shrinkage.posterior import remaining_variance


def sampling_variance(ops: Ops, weights: Array, data: Data) -> Array:
    """ν − σ², [..., n] or [..., n, D]: what a label inherits from the size of its bag."""
    grouped = "size_index" in data
    remaining = remaining_variance(data["spectrum"], data["distinct_sizes" if grouped else "size"])
    loadings, scalar = data["loadings"], data["outputs"] is None
    exposure = weights @ loadings if scalar else loadings.T @ weights
    variance = linear.apply_matrix(remaining, exposure**2, data)
    if grouped:
        return ops.xp.take(variance, data["size_index"], axis=-1 if scalar else -2)
    return variance


def shrinkage_likelihood(ops: Ops, parameters: Parameters, data: Data) -> Normal:
    """Normal(ξ, ν)."""
    noise = linear.each_row(parameters["noise"], data)
    scale = ops.xp.sqrt(noise**2 + sampling_variance(ops, parameters["weights"], data))
    return linear.normal_labels(ops, linear.linear_mean(parameters, data), scale, data)


SHRINKAGE = Program(
    linear.linear_prior,
    shrinkage_likelihood,
    linear.DIMS,
    linear.SCALES,
    compress=compress_normal_rows,
)
