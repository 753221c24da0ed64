"""The design of the exact kernel between bags, which keeps every training sample."""

from dataclasses import replace

import numpy as np

from bpd_models.embedding.double_sum import DoubleSum
from bpd_models.embedding.landmarks import Landmarks
from bpd_prob.data import Bags, offsets_of
from bpd_prob.embedding.design import Design
from bpd_prob.embedding.means import embed
from bpd_prob.embedding.sample import Sample
from bpd_prob.embedding.search import Candidate

# Ten billion kernel values, and an eigendecomposition of about the same cost.
MOST_SAMPLES, MOST_BAGS = 100_000, 3_000


def check_exact_size(bags: Bags) -> None:
    """Refuse, before any work, a double sum that would take hours or exhaust memory."""
    samples = int(bags.sizes.sum())
    if samples > MOST_SAMPLES or len(bags) > MOST_BAGS:
        raise ValueError(
            f"n_landmarks=None compares every pair of samples, and is limited to {MOST_SAMPLES:,} "
            f"samples in {MOST_BAGS:,} bags, but there are {samples:,} in {len(bags):,}: use "
            "landmarks, such as n_landmarks=500"
        )


def exact_candidate(bags: Bags, design: Design, landmarks: Landmarks, device: str) -> Candidate:
    """Features whose inner products are the double sums K_ij under the kernel of `landmarks`.

    Ridge regression on K^(−1/2) (⟨μ̂, μ̂_i⟩)_i is kernel ridge regression.
    """
    sample = Sample.draw(bags, 0, int(bags.sizes.sum()), design.encoder)
    order = np.argsort(sample.bag, kind="stable")
    shares = sample.weights / bags.total_weights[sample.bag]
    samples = replace(landmarks, points=sample.x[order])
    double_sum = DoubleSum(samples, offsets_of(bags.sizes), shares[order])
    (gram,) = embed(bags, design.encoder, [double_sum], device)
    values, vectors = np.linalg.eigh((gram + gram.T) / 2)
    kept = values > 1e-12 * values[-1]
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    exact = replace(design, landmarks=double_sum, representers=double_sum, whitening=whitening)
    return Candidate(exact, gram)
