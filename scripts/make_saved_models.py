"""Save one small model of each estimator, for the tests that later versions must open.

    python scripts/make_saved_models.py FOLDER

Run it once for each new format version, into a new folder under tests/prob/saved. Never rerun it
into an old folder: those files stand for the ones that users hold.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import bpd_prob as bp

folder = Path(sys.argv[1])
folder.mkdir(parents=True)
rng = np.random.default_rng(0)
level = rng.gamma(4.0, size=40).round(2)
bag = np.repeat(np.arange(40), rng.integers(1, 8, 40))
samples = pd.DataFrame({"bag": bag, "x": rng.normal(level[bag]).round(2), "y": level[bag]})
samples["kind"] = np.where(samples["x"] + rng.normal(size=len(bag)) > 4, "high", "low")
samples.to_csv(folder / "samples.csv", index=False)
bags = bp.read_bags(folder / "samples.csv", bag="bag", label="y")
table = bp.read_table(folder / "samples.csv", label="y", drop=["bag"])

laplace, nuts = bp.Laplace(draws=32), bp.NUTS(draws=400, warmup=300, chains=1)
models = [
    (bp.RBFNetwork(n_landmarks=4), bags),
    (bp.BLR(n_landmarks=4), bags),
    (bp.Shrinkage(n_landmarks=4), bags),
    (bp.BDR(n_landmarks=4, inference=nuts), bags),
    (bp.BagRegressor(n_landmarks=4, inference=laplace), bags),
    (bp.BayesianPD(inference=laplace), table),
    (bp.DebiasedRegressor(inference=laplace), table),
]
predictions = {}
for model, (X, y) in models:
    name = type(model).__name__
    model.set_params(random_state=0).fit(X, y).save(folder / f"{name}.bpd")
    predictions[name] = model.predict_dist(X[:5]).to_frame().reset_index(drop=True)
pd.concat(predictions, names=["model", "row"]).to_csv(folder / "predictions.csv")
