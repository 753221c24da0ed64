"""The losses among the things that are done to torch modules, and inside Lightning."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from bpd_prob import losses
from bpd_prob.priors import Binned, GaussianMixture

RNG = np.random.default_rng(0)
Y = torch.tensor(np.maximum(RNG.gamma(2.0, size=(2400, 1)) - 0.5, 0), dtype=torch.float32)
X = Y + torch.tensor(RNG.normal(scale=0.7, size=Y.shape), dtype=torch.float32)
BINS, MIXTURE = Binned.fit(Y), GaussianMixture.fit(Y)
VECTORS = GaussianMixture([1.0], np.ones((1, 12)), np.eye(12)[None])
BUILDERS = {
    "gai": lambda **kw: losses.GAILoss(MIXTURE, **kw),
    "vector gai": lambda **kw: losses.GAILoss(VECTORS, **kw),
    "bni": lambda **kw: losses.BNILoss(BINS, **kw),
    "bmc": lambda **kw: losses.BMCLoss(**kw),
    "vector bmc": lambda **kw: losses.BMCLoss(**kw),
    "histogram": lambda **kw: losses.HistogramLoss(BINS, **kw),
    "reweighted": lambda **kw: losses.ReweightedLoss(BINS),
    "softmax": lambda **kw: losses.BalancedSoftmaxLoss([9, 1]),
}
EVERY_LOSS = pytest.mark.parametrize("kind", BUILDERS)


def batch(kind, loss):
    if kind.startswith("vector"):
        return X[:480].view(40, 12).clone().requires_grad_(), Y[:480].view(40, 12)
    width = 2 if kind == "softmax" else getattr(loss, "n_outputs", 1)
    target = (Y[:40, 0] > 2).long() if kind == "softmax" else Y[:40]
    return (X[:40] * torch.linspace(1, -1, width)).requires_grad_(), target


class WithoutFloat64(TorchDispatchMode):
    """Refuses what Apple's MPS refuses."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) == torch.float64:
            raise TypeError(f"{function} gave float64")
        if "log_ndtr" in str(function):
            raise NotImplementedError(function)
        return result


@EVERY_LOSS
@pytest.mark.parametrize("fused", [True, False])
def test_single_precision_is_enough(kind, fused):
    def run():
        loss = BUILDERS[kind](fused=fused).to("cpu")
        pred, target = batch(kind, loss)
        (value := loss(pred, target)).backward()
        return value, pred.grad, [p.grad for p in loss.parameters()], loss.eval()(pred, target)

    with WithoutFloat64():
        found = run()
    torch.testing.assert_close(found, run(), rtol=1e-3, atol=1e-4)


@EVERY_LOSS
def test_a_loss_follows_its_inputs_to_another_device_and_back(kind):
    loss, fresh = BUILDERS[kind](), BUILDERS[kind]()
    pred, target = batch(kind, loss)
    assert loss(pred.to("meta"), target.to("meta")).is_meta
    assert loss(pred, target) == fresh(pred, target)


@pytest.mark.gpu
@EVERY_LOSS
def test_a_loss_on_the_cpu_takes_cuda_inputs(kind):
    results = []
    for device in ("cpu", "cuda"):
        loss = BUILDERS[kind]()
        pred, target = batch(kind, loss)
        (value := loss(pred.to(device), target.to(device))).backward()
        loss.eval()(pred.to(device), target.to(device))
        results.append((value.cpu(), pred.grad, [p.grad for p in loss.parameters()]))
        assert getattr(loss, "calibrated", True)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@EVERY_LOSS
def test_building_on_the_meta_device(kind):
    with torch.device("meta"):
        loss, assigned = BUILDERS[kind](), BUILDERS[kind]()
    fresh = BUILDERS[kind]()
    inputs = batch(kind, fresh)
    assert loss.to_empty(device="cpu")(*inputs) == fresh(*inputs)
    assigned.load_state_dict(fresh.state_dict(), assign=True)
    assert assigned(*inputs) == fresh(*inputs)


@EVERY_LOSS
@pytest.mark.parametrize("training", [True, False])
def test_a_first_call_in_inference_mode_does_not_stop_training(kind, training):
    loss = BUILDERS[kind]().train(training)
    pred, target = batch(kind, loss)
    with torch.inference_mode():
        loss(pred, target)
    loss.train()(pred, target).backward()
    assert pred.grad.any()


@pytest.mark.parametrize("kind", ["gai", "bni", "bmc"])
def test_noise_keeps_learning_in_a_bfloat16_model(kind):
    loss = BUILDERS[kind](noise=30.0).to(torch.bfloat16)
    nn.init.constant_(loss.noise_scale.log_factor, -2.0)
    optimiser, before = torch.optim.Adam(loss.parameters(), lr=1e-3), loss.noise
    for _ in range(10):
        optimiser.zero_grad()
        loss(X[:64].bfloat16(), Y[:64]).backward()
        optimiser.step()
    assert (loss.noise / before).item() == pytest.approx(0.99, abs=0.002)


@pytest.mark.parametrize("kind", ["bmc", "vector bmc"])
@pytest.mark.parametrize("use_buffers", [True, False])
def test_an_averaged_model_has_the_noise(kind, use_buffers):
    loss = BUILDERS[kind]()
    averaged = AveragedModel(loss, use_buffers=use_buffers)
    for log_factor in (0.0, 1.0):
        loss(*batch(kind, loss))
        nn.init.constant_(loss.noise_scale.log_factor, log_factor)
        averaged.update_parameters(loss)
    torch.testing.assert_close(averaged.module.noise, loss.noise / np.exp(0.5))


def test_a_checkpoint_with_priors_loads_with_weights_only_and_survives_a_cast():
    loss, file = losses.BNILoss(BINS), io.BytesIO()
    state = {k: v.half() if v.is_floating_point() else v for k, v in loss.state_dict().items()}
    torch.save({"priors": [BINS, MIXTURE], "state": state}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert losses.GAILoss(loaded["priors"][1])(X, Y) == losses.GAILoss(MIXTURE)(X, Y)
    other = losses.BNILoss(Binned([0, 20], [0.0]))
    other.load_state_dict(loaded["state"])
    assert other(X, Y) == loss(X, Y)


def test_a_checkpoint_of_version_0_1_loads():
    wanted, loss = losses.BNILoss(Binned([0, 20], [0.0]), 0.5), losses.BNILoss(BINS)
    arrays = {"edges": [0.0, 20.0], "log_density": [-np.log(20)]}
    state = {f"prior.{k}": torch.tensor(v, dtype=torch.float64) for k, v in arrays.items()}
    noise = {"noise_scale.log_factor": torch.zeros(1), "noise_scale.unit": torch.tensor([0.5])}
    loss.load_state_dict(state | noise)
    assert loss(X, Y) == wanted(X, Y)


@pytest.mark.filterwarnings("ignore:::lightning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["bmc", "histogram"])
def test_an_ordinary_lightning_loop_gives_calibrated_intervals(kind, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, prior):
            super().__init__()
            self.save_hyperparameters()
            self.loss = losses.BMCLoss() if kind == "bmc" else losses.HistogramLoss(prior)
            self.net = nn.Linear(1, getattr(self.loss, "n_outputs", 1))
            nn.init.zeros_(self.net.weight), nn.init.zeros_(self.net.bias)

        def training_step(self, batch):
            return self.loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.2)

    # The training inputs are less noisy than later ones, as they are for a network that overfits.
    training = DataLoader(TensorDataset((X + 2 * Y)[:640] / 3, Y[:640]), 64)
    validation = DataLoader(TensorDataset(X[640:1400], Y[640:1400]), 128)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=12,
        check_val_every_n_epoch=6,
        default_root_dir=tmp_path,
        **quiet,
    )
    trainer.fit(Model(BINS), training, validation)
    model = Model.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, weights_only=True
    )
    dist = model.loss.predict_dist(model.net(X[1400:]), target="train")
    assert model.loss.calibrated
    assert np.mean(np.abs(dist.pit(Y[1400:, 0].numpy(), 0) - 0.5) < 0.45) == pytest.approx(
        0.9, abs=0.04
    )
