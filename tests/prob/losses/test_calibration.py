"""Intervals after `calibrate` and after validation passes, where the true evidence is known."""

import copy
import warnings

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from bpd_prob.losses import BMCLoss, BNILoss, GAILoss, HistogramLoss, LossWarning, ReweightedLoss
from bpd_prob.losses.calibration import HeldOutSample
from bpd_prob.priors import Binned, GaussianMixture, Uniform

TRAINING = np.random.default_rng(0).gamma(2.0, size=3000)
BINS, MIXTURE = Binned.fit(TRAINING), GaussianMixture.fit(TRAINING)


def noisy(y, sd, seed=0):
    pred = y + np.random.default_rng([seed, 1]).normal(size=np.shape(y)) * sd
    return torch.tensor(pred, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


def held_out(n, sd, seed=1):
    return noisy(np.random.default_rng(seed).gamma(2.0, size=n), sd, seed)


def coverage(dist, y):
    return np.mean(np.abs(dist.pit(np.asarray(y), 0) - 0.5) < 0.45)


def spread(loss):
    return loss.predict_dist([4.0], bounds=(-np.inf, np.inf)).std().item()


def validate(loss, pred, y, size=100):
    loss.eval()
    with torch.inference_mode():
        for batch in zip(pred.split(size), y.split(size), strict=True):
            loss(*batch)


def step(loss):
    loss(*held_out(64, 0.1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: GAILoss(MIXTURE, 0.1),
        lambda: BNILoss(BINS, 0.1),
        lambda: BNILoss(BINS, 0.1, family="laplace"),
        lambda: BMCLoss(0.1),
        lambda: ReweightedLoss(BINS),
    ],
)
@pytest.mark.parametrize("balanced_validation", [False, True])
def test_an_overconfident_shrunken_network_covers_under_each_target(build, balanced_validation):
    loss, rng = build(), np.random.default_rng(2)
    loss(*noisy(TRAINING[:500], 0.1))
    draw = {"train": lambda n: rng.gamma(2.0, size=n), "flat": lambda n: rng.uniform(0, 8, n)}

    def network(kind, n):
        pred, y = noisy(draw[kind](n), 0.8, rng.integers(99))
        return 0.6 + 0.7 * pred, y

    loss.calibrate(*network("flat" if balanced_validation else "train", 2000))
    for kind, target in [("train", "train"), ("flat", Uniform(0, 8))]:
        pred, y = network(kind, 2000)
        assert coverage(loss.predict_dist(pred, target=target), y) == pytest.approx(0.9, abs=0.035)


@pytest.mark.parametrize("n", [12, 40])
@pytest.mark.parametrize("whole", [False, True])
def test_few_held_out_labels_still_cover(n, whole):
    rounded, found = np.round if whole else np.asarray, []
    loss = BNILoss(Binned.fit(rounded(TRAINING)))
    for seed in range(40):
        pred, y = noisy(rounded(np.random.default_rng(seed).gamma(2.0, size=n + 100)), 0.7, seed)
        found.append(
            coverage(loss.calibrate(pred[:n], y[:n]).predict_dist(pred[n:], target="train"), y[n:])
        )
    assert 0.86 < np.mean(found) < 0.95


@pytest.mark.parametrize("temperature", [0.5, 6.0])
def test_the_histogram_finds_its_temperature(temperature):
    prior = Binned.fit(TRAINING, bins=80)
    centres = (prior.stated_edges[1:] + prior.stated_edges[:-1]) / 2
    pred, y = held_out(4000, 0.8)
    logits = temperature * torch.tensor(stats.norm.logpdf(centres, pred[:, None], 0.8))
    validate(loss := HistogramLoss(prior), logits[:2000], y[:2000])
    dist = loss.predict_dist(logits[2000:], target="train")
    assert coverage(dist, y[2000:]) == pytest.approx(0.9, abs=0.025)


def test_each_dimension_and_a_predicted_noise_get_their_own_factor():
    rng = np.random.default_rng(0)
    y, stated = rng.normal(size=(3000, 2)), rng.uniform(0.1, 0.4, (3000, 1))
    pred, y = noisy(y, stated * [1.0, 3.0])
    loss = GAILoss(GaussianMixture([1.0], np.zeros((1, 2)), np.eye(2)[None]))
    loss.calibrate(pred, y, noise=stated)
    found = loss.predict_dist(pred, noise=stated).std() / stated
    np.testing.assert_allclose(found.mean(axis=0), [1.0, 3.0], rtol=0.07)


def test_one_wild_label_moves_nothing():
    pred, y = held_out(1000, 0.5)
    clean = spread(GAILoss(MIXTURE).calibrate(pred, y))
    y[0] = 1e6
    assert spread(GAILoss(MIXTURE).calibrate(pred, y)) == pytest.approx(clean, rel=0.02)


def test_calibration_leaves_training_alone_and_is_saved_without_its_labels(make_loss):
    loss, twin, other = (make_loss(noise=0.1) for _ in range(3))
    validate(loss, *held_out(600, 0.5))
    other.load_state_dict(state := loss.state_dict())
    assert spread(other) == spread(loss) == spread(copy.deepcopy(loss)) > 0.4
    assert sum(tensor.numel() for tensor in state.values()) < 50
    assert loss.noise == twin.noise
    assert loss.train()(*held_out(64, 0.1)) == twin(*held_out(64, 0.1))


def test_the_latest_pass_counts_until_an_explicit_calibration_does():
    loss = GAILoss(MIXTURE, learn_noise=False)
    validate(loss, *held_out(600, 2.0))
    step(loss.train())
    assert not loss.calibrated, "a pass before training says nothing of the trained network"
    for sd, trains in [(1.0, True), (0.3, True), (0.6, False)]:
        if trains:
            step(loss.train())
        validate(loss, *held_out(600, sd))
        assert spread(loss) == pytest.approx(sd, rel=0.15)
    loss.calibrate(*held_out(600, 0.2))
    validate(loss, *held_out(600, 1.0))
    step(loss.train())
    assert spread(loss) == pytest.approx(0.2, rel=0.15)
    validate(loss, *held_out(600, 1.0))
    assert spread(loss) == pytest.approx(1.0, rel=0.15)


def test_calling_eval_before_every_batch_does_not_calibrate_on_the_last_one():
    loss = GAILoss(MIXTURE)
    validate(loss, *held_out(600, 1.0))
    validate(loss, *held_out(12, 0.01))
    assert spread(loss) == pytest.approx(1.0, rel=0.2)


def test_the_sample_is_bounded_and_even_over_the_pass():
    sample, values = HeldOutSample(500), torch.arange(100_000.0)[:, None]
    for batch in values.split(7000):
        sample.add(len(batch), batch.__getitem__, batch[:, 0] % 10 > 0, batch.device)
    rows = sample.rows().ravel()
    assert len(rows) == 500
    assert (rows % 10 > 0).all()
    np.testing.assert_allclose(np.histogram(rows, 5, (0, 100_000))[0], 100, atol=10)


@pytest.mark.parametrize("kind", [BNILoss, HistogramLoss])
def test_a_compiled_loss_calibrates_too(kind):
    eager, traced, (pred, y) = kind(BINS), kind(BINS), held_out(300, 0.5)
    if kind is HistogramLoss:
        pred = pred[:, None] * torch.linspace(0, 1, eager.n_outputs)
    validate(eager, pred, y)
    validate(torch.compile(traced, backend="eager", fullgraph=True), pred, y)
    np.testing.assert_allclose(
        *(loss.predict_dist(pred[:5]).interval() for loss in (eager, traced))
    )


@pytest.mark.parametrize("kind", [BNILoss, HistogramLoss])
def test_uncalibrated_intervals_warn_once_and_point_predictions_never(kind):
    loss = kind(BINS)
    pred = torch.ones(3, loss.n_outputs if kind is HistogramLoss else 1)
    dist = loss.predict_dist(pred)
    dist.mean(), dist.median()
    with pytest.warns(LossWarning, match="calibrate") as caught:
        dist.interval(), dist.to_frame(), loss.predict_dist(pred).quantile(0.1)
    assert len(caught) == 1


def test_a_stated_noise_is_used_as_it_is():
    loss = GAILoss(MIXTURE).calibrate(*held_out(100, 1.0))
    dist = loss.predict_dist([4.0, 5.0], noise=0.25, bounds=(-np.inf, np.inf))
    np.testing.assert_allclose(dist.quantile(stats.norm.cdf(1)), [4.25, 5.25], atol=5e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GAILoss(MIXTURE).calibrate(*held_out(5, 1.0)), "at least 10"),
        (lambda: GAILoss(MIXTURE).calibrate(np.ones(20), np.full(20, np.nan)), "mask="),
        (lambda: GAILoss(MIXTURE).calibrate(np.ones(20), np.ones(19)), "shape"),
        (lambda: ReweightedLoss(BINS).predict_dist([1.0]), "calibrate"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("kind", ["gai", "bni", "bmc"])
@pytest.mark.parametrize("target", ["balanced", "train"])
def test_no_age_is_negative(kind, target):
    rng = np.random.default_rng(0)
    ages = np.r_[rng.geometric(0.4, 600), np.round(rng.gamma(6, 6, 3000))].astype(np.float32)
    loss = {
        "gai": lambda: GAILoss(GaussianMixture.fit(ages)),
        "bni": lambda: BNILoss(Binned.fit(ages)),
        "bmc": BMCLoss,
    }[kind]()
    for batch in torch.tensor(rng.permutation(ages)).split(256):
        loss(batch, batch)
    dist = loss.predict_dist([-150.0, -40.0, 0.0], target=target, noise=10.0)
    assert dist.quantile(0.01).min() >= 0


def test_bmc_in_sixty_dimensions_is_as_good_as_least_squares_and_covers():
    rng = np.random.default_rng(0)
    x, y = noisy(rng.gamma(4.0, 0.5, (4000, 60)) - 2, 1.0)
    model, loss = nn.Linear(60, 60), BMCLoss()
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    optimiser = torch.optim.Adam([*model.parameters(), *loss.parameters()], lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 200)
    for rows in rng.integers(3000, size=(200, 256)):
        optimiser.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimiser.step(), schedule.step()
    least_squares = x[3000:3300] @ torch.linalg.lstsq(x[:3000], y[:3000]).solution
    dist, truth = loss.predict_dist(model(x[3000:3300]), target="train"), y[3000:3300].numpy()
    assert np.mean((dist.mean() - truth) ** 2) < 1.1 * np.mean((least_squares.numpy() - truth) ** 2)
    with warnings.catch_warnings(action="ignore", category=LossWarning):
        assert coverage(dist, truth) == pytest.approx(0.9, abs=0.025)
