"""The poster's experiment on faces: the mean age of a bag of photographs, of which many hold one.

    python benchmarks/face_bags.py --images DIR [--splits 10]

UTKFace does not say who is in a photograph, so a bag holds faces of similar age, as one actor's
photographs do, and 22% of the bags hold a single face. As in the poster, a sample is the last
hidden layer of a network that was trained on other faces' ages (the MSE head of `faces.py`), and
the peer averages that network's predictions. The bags are made of the validation, development and
test faces of `face_features.py`. Each split tests a quarter of them.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from bag_tasks import bag_models, scored, show
from face_features import load
from faces import train
from scipy import stats

import bpd_prob as bp


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=10)
    args = parser.parse_args()
    data, rng = load(args.images), np.random.default_rng(0)
    net = train(*data.pop("train"), torch.nn.MSELoss(), seed=0)
    features, ages = map(torch.cat, zip(*data.values(), strict=True))
    hidden, estimates, ages = net[0](features).numpy(), net(features).numpy(), ages.double().numpy()
    sizes = np.where(rng.random(2000) < 0.22, 1, 2 + np.floor(rng.lognormal(0.7, 1.0, 2000)))
    ends, order = np.cumsum(sizes).astype(int), np.argsort(ages + rng.normal(0, 4, len(ages)))
    members = np.split(order, ends[ends < len(order)])
    X = bp.Bags([hidden[m] for m in members])
    y, averaged = (np.array([values[m].mean() for m in members]) for values in (ages, estimates))
    print(f"{X}; {np.mean(X.sizes == 1):.0%} of the bags have one face")
    rows = []
    for seed in range(args.splits):
        test, fit = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) // 4])
        log_prob = stats.norm.logpdf(
            y[test], averaged[test], np.sqrt(np.mean((y - averaged)[fit] ** 2))
        )
        rows.append(scored("The network, averaged", y[test], averaged[test], log_prob))
        rows += bag_models(X, y, fit, test, seed)
    show("Bags of faces", rows)


if __name__ == "__main__":
    main()
