import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

from bpd_prob import adjust_logits
from bpd_prob.losses import BalancedSoftmaxLoss, ReweightedLoss
from bpd_prob.priors import Binned, Categorical
from bpd_prob.reweighting import label_weights

PRIOR = Categorical([80, 15, 5])


@pytest.fixture
def pixels():
    rng = np.random.default_rng(0)
    return torch.tensor(rng.normal(size=(2, 3, 4, 5))), torch.tensor(
        rng.integers(3, size=(2, 4, 5))
    )


@pytest.mark.parametrize("tau", [1.0, 0.5])
def test_balanced_softmax_is_table_5(pixels, tau):
    logits, classes = pixels
    joint = logits.exp() * torch.tensor(PRIOR.probs**tau).view(3, 1, 1)
    expected = -(joint.gather(1, classes[:, None])[:, 0] / joint.sum(dim=1)).log()
    each = BalancedSoftmaxLoss(PRIOR, tau=tau, reduction="none")(logits, classes)
    torch.testing.assert_close(each, expected)
    loss, valid = BalancedSoftmaxLoss(PRIOR, tau=tau), classes > 0
    one_hot = torch.nn.functional.one_hot(classes).movedim(-1, 1).double()
    for args in [(classes, valid), (one_hot, valid), (classes.where(valid, -100),)]:
        torch.testing.assert_close(loss(logits, *args), expected[valid].mean())
    torch.testing.assert_close(loss(logits, one_hot), expected.mean())
    assert loss(logits, classes, classes < 0) == 0


def test_adjusted_logits_are_the_likelihood_under_bayes_rule():
    likelihood = np.random.default_rng(0).dirichlet(np.ones(3), size=6)
    logits = np.log(likelihood * PRIOR.probs)
    np.testing.assert_allclose(special.softmax(adjust_logits(logits, PRIOR), axis=1), likelihood)
    np.testing.assert_allclose(adjust_logits(logits, PRIOR, target=PRIOR), logits)
    np.testing.assert_allclose(
        adjust_logits(logits, PRIOR, 0.5), np.log(likelihood * PRIOR.probs**0.5)
    )


def test_adjust_logits_keeps_the_kind_of_its_input(pixels):
    logits = pixels[0].float()
    on_numpy = adjust_logits(logits.numpy(), PRIOR)
    torch.testing.assert_close(adjust_logits(logits, PRIOR), torch.from_numpy(on_numpy))
    frame = pd.DataFrame(np.zeros((2, 3)), columns=list("abc"))
    assert adjust_logits(frame, PRIOR).idxmax(axis=1).tolist() == ["c", "c"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: adjust_logits(np.zeros((3, 2)), PRIOR), "3 classes"),
        (lambda: adjust_logits(np.zeros(2), [5, 0]), "class 1 has probability 0"),
        (lambda: BalancedSoftmaxLoss(PRIOR)(torch.zeros(4, 1), torch.zeros(4)), "3 classes"),
        (lambda: BalancedSoftmaxLoss(PRIOR)(torch.zeros(4, 3), torch.zeros(4)), "integer classes"),
        (lambda: label_weights(np.ones((4, 2))), "scalar labels"),
        (lambda: label_weights([1.0, 2.0], power=-1), "power"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("power", [1.0, 0.5])
def test_unsmoothed_weights_are_inverse_counts(power):
    counts = np.array([600, 300, 100])
    y = np.repeat([0.5, 1.5, 2.5], counts)
    prior = Binned.fit(y, bins=[0, 1, 2, 3], smoothing="histogram")
    expected = np.repeat(counts**-power, counts)
    np.testing.assert_allclose(
        label_weights(y, prior, power=power), expected / expected.mean(), 2e-3
    )


def test_smoothed_weights_flatten_the_labels_and_survive_a_wild_one():
    y = np.random.default_rng(0).beta(1, 2, size=20_000)
    weights = label_weights(y)
    np.testing.assert_allclose(np.histogram(y, 5, weights=weights)[0] / len(y), 0.2, atol=0.03)
    np.testing.assert_allclose(label_weights(np.r_[y, 1e6])[:-1], weights, rtol=0.05)
    capped = label_weights(y, max_ratio=2)
    assert capped.max() / np.median(capped) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("error", "exponent"), [("squared", 2), ("absolute", 1)])
def test_the_reweighted_loss_uses_the_same_weights(error, exponent):
    y = np.random.default_rng(0).beta(1, 2, size=2000)
    prior = Binned.fit(y, bins=10, smoothing="histogram", bounds=(0, 1))
    loss = ReweightedLoss(prior, power=0.5, error=error)(torch.tensor(y / 2), torch.tensor(y))
    expected = np.mean(label_weights(y, prior, power=0.5) * (y / 2) ** exponent)
    assert loss.item() == pytest.approx(expected, rel=0.01)
