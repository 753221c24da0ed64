import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bpd_prob.data import Bags, storage


def make_frames(kind):
    rng = np.random.default_rng(0)
    draw = {
        "continuous": lambda n: {"a": rng.normal(size=n), "b": rng.normal(size=n)},
        "discrete": lambda n: {"a": rng.integers(2, size=n), "b": rng.choice(["x", "y"], n)},
    }[kind]
    return [pd.DataFrame(draw(n)) for n in rng.integers(1, 30, 60)]


@pytest.mark.parametrize("kind", ["continuous", "discrete"])
@pytest.mark.parametrize("n", [50, 10**6])
def test_order_chunking_and_weight_scale_do_not_matter(kind, n, monkeypatch):
    rng, frames = np.random.default_rng(1), make_frames(kind)
    weights = [rng.integers(1, 4, len(frame)).astype(float) for frame in frames]
    ids = np.array([f"bag {i}" for i in range(len(frames))])
    expected = Bags(frames, ids=ids, weights=weights).subsample(n, seed=3)

    monkeypatch.setattr(storage, "rows_per_chunk", lambda n_columns: 100)
    order = rng.permutation(len(frames))
    rows = {i: rng.permutation(len(frames[i])) for i in order}
    shuffled = [frames[i].iloc[rows[i]] for i in order]
    scaled = [10 * weights[i][rows[i]] for i in order]
    sample = Bags(shuffled, ids=ids[order], weights=scaled).subsample(n, seed=3)
    pd.testing.assert_frame_equal(sample.frame, expected.frame)
    np.testing.assert_array_equal(order[sample.bag], expected.bag)
    np.testing.assert_array_equal(sample.weights, 10 * expected.weights)
    pd.testing.assert_frame_equal(
        Bags(shuffled).subsample(n, 3).frame, Bags(frames).subsample(n, 3).frame
    )


def test_a_full_sample_has_every_row_once_with_its_bag():
    frames = make_frames("discrete")
    sample = Bags(frames).subsample(10**6, seed=0)
    expected = pd.concat([frame.assign(bag=i) for i, frame in enumerate(frames)])
    found = sample.frame.assign(bag=sample.bag)
    pd.testing.assert_series_equal(*(f.value_counts().sort_index() for f in (found, expected)))


@pytest.mark.parametrize("size", [1, 100, 20_000])
def test_repeated_rows_are_sampled_fairly(size):
    """Counts are hypergeometric, whether repeats lie within a bag or across identical bags."""
    values = np.repeat([0.0, 1.0], [16_000, 4_000])
    bags = Bags.from_rows(values[:, None], np.full(len(values) // size, size))
    samples = [bags.subsample(500, seed) for seed in range(60)]
    law = stats.hypergeom(20_000, 4_000, 500)
    z = (np.array([sample.frame[0].sum() for sample in samples]) - law.mean()) / law.std()
    assert abs(z.mean()) < 4 / np.sqrt(60)
    assert abs(z.std() - 1) < 4 / np.sqrt(2 * 60)
    if size == 1:
        assert len(set(samples[0].bag)) == 500
