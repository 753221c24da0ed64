"""UTKFace's ages, its split, and the features that a frozen ResNet-18 gives each face.

    python benchmarks/face_features.py --images DIR      # needs `huggingface_hub` and `safetensors`

DIR holds the aligned and cropped faces of UTKFace (Zhang, Song and Qi 2017), which is for
non-commercial research only. A file's name starts with the age. The test set has up to 15 faces of
each age from 1 to 90; 7,000 of the others train and 1,200 validate. Up to 18 more of each age
are a balanced development set, on which defaults are chosen. The features are the mean of each
channel in the network's last three stages, at 128 pixels. They take a few CPU minutes, and are
cached in the system's temporary folder.
"""

import argparse
import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.nn.functional import batch_norm, conv2d, max_pool2d

BACKBONE, PIXELS = "timm/resnet18.a1_in1k", 128
MEAN, SD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def split(folder):
    """A row for each face in use, with its `path`, `age` and `part`."""
    faces = pd.DataFrame({"path": sorted(folder.glob("*.jpg"))})
    faces["age"] = [int(path.name.partition("_")[0]) for path in faces["path"]]
    faces = faces[faces["age"].between(1, 90)].sample(frac=1, random_state=0)
    tested = faces.groupby("age").cumcount() < 15
    rest = faces[~tested].sample(8200, random_state=1)
    parts = {"train": rest[:7000], "validation": rest[7000:], "test": faces[tested]}
    spare = (
        faces.drop(rest.index).drop(parts["test"].index).sort_index().sample(frac=1, random_state=0)
    )
    parts["development"] = spare[spare.groupby("age").cumcount() < 18]
    return pd.concat([rows.assign(part=name) for name, rows in parts.items()], ignore_index=True)


def pooled_stages(weights, x):
    """Features [B, 896] of images [B, 3, H, W]."""

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        names = "running_mean", "running_var", "weight", "bias"
        x = conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x, pooled = max_pool2d(layer(x, "conv1", "bn1", 2).relu_(), 3, 2, 1), []
    for stage in range(1, 5):
        for block in range(2):
            at, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            inner = layer(x, f"{at}.conv1", f"{at}.bn1", stride).relu_()
            if stride == 2:
                x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2)
            x = layer(inner, f"{at}.conv2", f"{at}.bn2").add_(x).relu_()
        pooled.append(x.mean(dim=(2, 3)))
    return torch.cat(pooled[1:], dim=1)


def pixels(path):
    with Image.open(path) as image:
        small = image.convert("RGB").resize((PIXELS, PIXELS), Image.Resampling.BICUBIC)
    return (np.asarray(small, dtype=np.float32) / 255 - MEAN) / SD


def features(paths):
    digest = hashlib.sha256("\n".join([BACKBONE, *(p.name for p in paths)]).encode()).hexdigest()
    cache = Path(tempfile.gettempdir()) / f"bpd-faces-{digest[:16]}.npy"
    if not cache.exists():
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights, found = load_file(hf_hub_download(BACKBONE, "model.safetensors")), []
        for start in range(0, len(paths), 32):
            batch = torch.from_numpy(np.stack([pixels(path) for path in paths[start : start + 32]]))
            found.append(pooled_stages(weights, batch.permute(0, 3, 1, 2)))
        np.save(cache, torch.cat(found).numpy())
    return np.load(cache)


def load(folder):
    """{part: (features [n, 896], ages [n])}, standardised on the training part."""
    faces = split(folder)
    X, ages = features(list(faces["path"])), faces["age"].to_numpy(np.float32)
    rows = {name: (faces["part"] == name).to_numpy() for name in faces["part"].unique()}
    X = (X - X[rows["train"]].mean(axis=0)) / (X[rows["train"]].std(axis=0) + 1e-6)
    return {name: (torch.tensor(X[part]), torch.tensor(ages[part])) for name, part in rows.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, required=True)
    for name, (X, _) in load(parser.parse_args().images).items():
        print(name, tuple(X.shape))
