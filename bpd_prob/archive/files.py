"""Saving and loading a model.

    manifest.json    the format, its version, and the versions of the libraries that wrote it
    model/           the estimator, without its training data
    training/        the training data, only if they were asked for

`nodes` describes the two folders.
"""

import copy
import json
import zipfile
import zlib
from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

from sklearn.base import BaseEstimator

from bpd_prob.archive import manifest, nodes, records
from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.foreign import Trust
from bpd_prob.archive.kernels import build_kernel
from bpd_prob.archive.values import Codec
from bpd_prob.estimators.fitted import TrainingData
from bpd_prob.estimators.mean_prediction import with_mean_prediction
from bpd_prob.io.files import atomic_write

_MODEL, _TRAINING = "model/", "training/"
_ZIP_MAGIC = b"PK\x03\x04"
_DAMAGED = "it is truncated or damaged: copy or save it again"


def save(model: Any, path: str | PathLike[str], training_data: bool = False) -> None:
    """Write an estimator to `path`. If writing fails, any file already there is left whole.

    The training examples' ids, labels and features are written only with `training_data=True`.
    """
    if not (isinstance(model, BaseEstimator) and records.is_ours(model)):
        raise ModelFileError(
            f"only bpd-prob's own estimators can be saved, and {type(model).__name__} is not one"
        )
    if training_data:
        model.fitted_.training_data("saving with training_data=True")
    elif "fitted_" in vars(model):
        model = copy.copy(model)
        model.fitted_ = with_mean_prediction(model.fitted_).without_training_data()
    training: list[Any] = []

    def set_aside(data: Any) -> list[int]:
        training.append(data)
        return [len(training) - 1]

    aside = Codec(lambda value: isinstance(value, TrainingData), set_aside, training.__getitem__)
    sections = {_MODEL: nodes.Section(model, {"training": aside})}
    if training_data:
        sections[_TRAINING] = nodes.Section(training)
    header = manifest.header(name for each in sections.values() for name in each.libraries)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        nodes.write_json(archive, manifest.MEMBER, header)
        for folder, section in sections.items():
            section.write(archive, folder)


def load(
    path: str | PathLike[str], *, trusted: Iterable[str | type] = (), kernel: Any = None
) -> Any:
    """The estimator saved at `path`. No code is run from the file.

    `trusted` allows third-party types that are refused by default, as classes or by the names that
    the refusal gives. `kernel` is your own GPyTorch kernel, if the model was fitted with one.
    """
    if isinstance(trusted, str | type | bool):
        raise TypeError(f"trusted must be a list of types or their names, not {trusted!r}")
    with Path(path).expanduser().open("rb") as file:
        try:
            return _read(file, trusted, kernel)
        except ModelFileError as error:
            raise ModelFileError(f"cannot load {path}: {error}") from error.__cause__


def _read(file: BinaryIO, trusted: Iterable[str | type], kernel: Any) -> Any:
    if not _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC))):
        raise ModelFileError(manifest.NOT_A_MODEL)
    try:
        with zipfile.ZipFile(file) as archive:
            header = manifest.read(archive)
            trust = Trust.of(trusted, header["libraries"])
            builders = {"kernel": partial(build_kernel, kernel)}
            if header["version"] == 1:
                from bpd_prob.archive import format1

                model = format1.read(archive, header["nodes"], trust, builders)
            else:
                model = _read_sections(archive, trust, builders)
    except ModelFileError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ModelFileError(_DAMAGED) from error
    # Nodes that were altered can make NumPy and pandas fail in these ways.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelFileError(f"{_DAMAGED} ({type(error).__name__}: {error})") from error
    if not isinstance(model, BaseEstimator):
        raise ModelFileError(manifest.NOT_A_MODEL)
    return model


def _read_sections(archive: zipfile.ZipFile, trust: Trust, builders: nodes.Builders) -> Any:
    members = set(archive.namelist())

    def section(folder: str, **more: Any) -> Any:
        skops = folder + nodes.FOREIGN
        foreign = trust.load(archive.read(skops)) if skops in members else []
        listed = json.loads(archive.read(folder + nodes.NODES))
        special = {**builders, "foreign": foreign.__getitem__, **more}
        return nodes.restore(archive, folder, listed, special)

    if _TRAINING + nodes.NODES in members:
        return section(_MODEL, training=section(_TRAINING).__getitem__)
    return section(_MODEL, training=lambda number: None)
