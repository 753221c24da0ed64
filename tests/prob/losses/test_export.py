"""`to_module` against `predict_dist`: in torch, exported, compiled and in ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from bpd_prob.losses import BMCLoss, BNILoss, GAILoss, HistogramLoss, LossWarning, ReweightedLoss
from bpd_prob.priors import Binned, GaussianMixture, Independent

# torch's own exporters use parts of torch that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

GAMMA = np.random.default_rng(0).gamma(2.0, size=(1500, 2))
LABELS = {
    "continuous": GAMMA[:, 0],
    "ages": np.round(10 * GAMMA[:, 0]).clip(max=90),
    "prices": np.round(500 * GAMMA[:, 0]),
    "zero-heavy": np.maximum(GAMMA[:, 0] - 1.5, 0),
    "vectors": GAMMA @ [[1.0, 0.5], [0.0, 3.0]],
}
BUILDERS = {
    "gai": lambda y: GAILoss(GaussianMixture.fit(y)),
    "bni": lambda y: BNILoss(Binned.fit(y), family="laplace"),
    "bmc": lambda y: BMCLoss(),
    "reweighted": lambda y: ReweightedLoss(Binned.fit(y)),
    "histogram": lambda y: HistogramLoss((Binned if y.ndim == 1 else Independent).fit(y)),
}


def calibrated(kind, labels, predicted_noise=False):
    """A loss, and the inputs of its module."""
    y, rng = LABELS[labels], np.random.default_rng(1)
    loss, sd = BUILDERS[kind](y), 0.4 * y.std(axis=0) * rng.uniform(0.3, 2, y.shape)
    pred = rng.normal(size=(len(y), loss.n_outputs)) if kind == "histogram" else rng.normal(y, sd)
    inputs = [torch.tensor(values, dtype=torch.float32) for values in (pred, sd)]
    loss(inputs[0], torch.tensor(y))
    if kind != "histogram":
        loss.calibrate(inputs[0][:300], y[:300], noise=sd[:300] if predicted_noise else None)
        inputs[0][:2] = torch.tensor(np.multiply.outer([-10, 15], y.std(axis=0)))
    else:
        loss._fitted = np.full(loss.dim, 1.5)
    return loss, tuple(values[:200] for values in inputs[: 1 + predicted_noise])


def assert_agrees(found, dist, level=0.9, tolerance=5e-3):
    expected = dict(zip(("lower", "upper"), dist.interval(level), strict=True))
    expected |= {"mean": dist.mean(), "median": dist.median()}
    for name, values in expected.items():
        assert found[name].shape == values.shape
        # A quantile on a long lattice, or far beyond the labels, may be one step off.
        step = (np.ptp(values) > 400) | (values > 150)
        if name != "mean" and values.ndim == 1:
            # So may one whose level falls on the very edge of an atom's jump.
            at = {"lower": (1 - level) / 2, "median": 0.5, "upper": (1 + level) / 2}[name]
            step |= (dist.mass(values) > 0) & (np.abs(dist.cdf(values) - at) < 1e-4)
        allowed = tolerance * values.std(axis=0) + 1.01 * step * (name != "mean") + 1e-5
        assert np.all(np.abs(np.asarray(found[name]) - values) <= allowed), name


@pytest.mark.parametrize(
    ("kind", "labels", "target"),
    [
        *((kind, "continuous", "balanced") for kind in BUILDERS),
        *((kind, labels, "train") for kind in ("gai", "histogram") for labels in LABELS),
        ("bni", "zero-heavy", "balanced"),
        ("gai", "ages", "balanced"),
        ("bmc", "vectors", "balanced"),
    ],
)
def test_the_module_equals_predict_dist(kind, labels, target):
    loss, (pred,) = calibrated(kind, labels)
    module = loss.to_module(target=target, level=0.8)
    assert_agrees(module(pred), loss.predict_dist(pred, target=target), 0.8)
    assert all(values.isnan().all() for values in module(pred[:1] * torch.nan).values())


@pytest.mark.parametrize(
    ("kind", "labels", "target"),
    [
        ("gai", "continuous", "train"),
        ("bni", "zero-heavy", "train"),
        ("gai", "ages", "balanced"),
        ("gai", "vectors", "balanced"),
    ],
)
def test_a_predicted_noise_is_a_second_input(kind, labels, target):
    loss, (pred, noise) = calibrated(kind, labels, predicted_noise=True)
    found = loss.to_module(target=target, predicted_noise=True)(pred[2:], noise[2:])
    assert_agrees(found, loss.predict_dist(pred[2:], noise=noise[2:], target=target))


@pytest.mark.parametrize("kind", ["gai", "histogram"])
@pytest.mark.parametrize("labels", ["continuous", "vectors"])
def test_pixels_and_bounds(kind, labels):
    loss, (pred,) = calibrated(kind, labels)
    module, images = loss.to_module(bounds=(0, 6)), pred.reshape(2, 10, 10, -1).movedim(-1, 1)
    for name, values in module(images).items():
        rows = values.flatten() if labels == "continuous" else values.movedim(1, -1).flatten(0, 2)
        torch.testing.assert_close(rows, module(pred)[name])
    assert all(((values >= 0) & (values <= 6)).all() for values in module(1e4 * pred).values())


def test_an_uncalibrated_export_warns():
    with pytest.warns(LossWarning, match="calibrate"):
        BNILoss(Binned([0, 1], [0.0])).to_module()


def exported(module, inputs):
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    return torch.export.export(module, tuple(x[:5] for x in inputs), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    ("kind", "labels", "target", "predicted_noise"),
    [
        ("histogram", "ages", "balanced", False),
        ("gai", "ages", "balanced", False),
        ("gai", "vectors", "train", False),
        ("bni", "zero-heavy", "train", True),
    ],
)
def test_onnx_runtime_and_a_compiler_agree_with_predict_dist(kind, labels, target, predicted_noise):
    runtime = pytest.importorskip("onnxruntime")
    loss, inputs = calibrated(kind, labels, predicted_noise)
    options = {"predicted_noise": True} if predicted_noise else {}
    module, inputs = loss.to_module(target=target, **options), [x[2:] for x in inputs]
    dist = loss.predict_dist(inputs[0], target=target, **({"noise": inputs[1]} if options else {}))
    names = ["mean", "median", "lower", "upper"]
    model = torch.onnx.export(exported(module, inputs), output_names=names, verbose=False)
    session = runtime.InferenceSession(model.model_proto.SerializeToString())
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_agrees(dict(zip(names, session.run(names, feed), strict=True)), dist)
    assert_agrees(torch.compile(module, backend="eager", fullgraph=True)(*inputs), dist)


def test_an_export_runs_without_the_package(tmp_path):
    loss, inputs = calibrated("histogram", "ages")
    torch.export.save(exported(loss.to_module(), inputs), tmp_path / "head.pt2")
    torch.save(inputs[0], tmp_path / "inputs.pt")
    script = (
        "import sys, torch; sys.modules['bpd_prob'] = sys.modules['bpd_models'] = None\n"
        "torch.save(torch.export.load('head.pt2').module()(torch.load('inputs.pt')), 'found.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_agrees(torch.load(tmp_path / "found.pt"), loss.predict_dist(inputs[0]))
