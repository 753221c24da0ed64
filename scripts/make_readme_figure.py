"""Draw the README's figure: python scripts/make_readme_figure.py docs/overview.png"""

import sys

import numpy as np
from matplotlib.figure import Figure

import bpd_prob as bp

figure = Figure(figsize=(10, 3.8), dpi=90, layout="constrained")
left, right = figure.subplots(1, 2)

X, y = bp.datasets.make_gamma_bags(2000, random_state=0)
model = bp.BagRegressor(random_state=0).fit(X[:1500], y[:1500])
bp.plot.predicted_against_true(y[1500:], model.predict_dist(X[1500:]), ax=left)
left.set_title("Small bags are shrunk, and get wide intervals")

X, y = bp.datasets.make_imbalanced_linear(skew="low", random_state=0)
model, grid = bp.BayesianPD(random_state=0).fit(X, y), np.linspace(0, 10, 50)
right.scatter(X["x"], y, s=4, color="0.7", label="training pairs")
right.plot(grid, grid, "k--", linewidth=1, label="truth")
for target in ("train", "balanced"):
    mean = model.predict_dist(grid[:, None], target).mean()
    right.plot(grid, mean, label=f'target="{target}"')
right.set_title("A balanced target recovers the true line")
right.set(xlabel="x", ylabel="y")
right.spines[["top", "right"]].set_visible(False)
right.legend(frameon=False)
figure.savefig(sys.argv[1])
