"""Saving and loading a model.

    manifest.json    the format, its version, the libraries that wrote it, and the other members
    model/           the estimator, without its training data
    training/        the training data, only if they were asked for

`nodes` describes the two folders.
"""

import copy
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from lzma import LZMAError
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from bpd_prob.archive import functions, manifest, nodes, records
from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.kernels import build_kernel
from bpd_prob.archive.saved import SavedModel
from bpd_prob.archive.values import Codec
from bpd_prob.estimators.fitted import TrainingData
from bpd_prob.estimators.mean_prediction import with_mean_prediction
from bpd_prob.io.files import atomic_write

if TYPE_CHECKING:
    from bpd_prob.archive.foreign import Trust

_MODEL, _TRAINING = "model/", "training/"
_ZIP_MAGIC = b"PK\x03\x04"
_DAMAGED = "it is truncated or damaged: copy or save it again"


def save(model: Any, path: str | PathLike[str], training_data: bool = False) -> None:
    """Write an estimator to `path`. If writing fails, any file already there is left whole.

    The training examples' ids, labels and features are written only with `training_data=True`.
    """
    model = records.as_our_estimator(model)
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
    special = {"training": aside, "function": functions.codec(model)}
    sections = {_MODEL: nodes.Section(model, special)}
    if training_data:
        sections[_TRAINING] = nodes.Section(training)
    header = manifest.header(name for each in sections.values() for name in each.libraries)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for folder, section in sections.items():
            section.write(archive, folder)
        nodes.write_json(archive, manifest.MEMBER, header | {"members": _checksums(archive)})


def _checksums(archive: zipfile.ZipFile) -> dict[str, int]:
    """Of every member but the manifest. Nodes are checked as they are read, and have 0."""
    members = (each for each in archive.infolist() if each.filename != manifest.MEMBER)
    return {
        m.filename: 0 if m.filename.endswith(nodes.NODES) else m.CRC
        for m in members
        if not m.is_dir()
    }


def load(
    path: str | PathLike[str],
    *,
    trusted: Iterable[str | type] = (),
    kernel: Any = None,
    model: Any = None,
) -> Any:
    """The estimator saved at `path`. No code is run from the file.

    `trusted` allows third-party types that are refused by default, as classes or by the names that
    the refusal gives. `kernel` is your own GPyTorch kernel, if the model was fitted with one, and
    `model` the function of a `ModelRegressor`.
    """
    saved = read(path, trusted=trusted, kernel=kernel, model=model)
    with _explained(path):
        functions.check(saved.fields[records.ATTRIBUTES].get("fitted_"))
        return saved.estimator()


def read(
    path: str | PathLike[str],
    *,
    trusted: Iterable[str | type] = (),
    kernel: Any = None,
    model: Any = None,
) -> SavedModel:
    """What `load` makes its estimator from. It can predict, and needs no scikit-learn for that."""
    if isinstance(trusted, str | type | bool):
        raise TypeError(f"trusted must be a list of types or their names, not {trusted!r}")
    with Path(path).expanduser().open("rb") as file, _explained(path):
        return _read(file, tuple(trusted), kernel, model)


@contextmanager
def _explained(path: str | PathLike[str]) -> Iterator[None]:
    """Turn each way in which a bad file fails into an error that names the file and the cause."""
    start = f"cannot load {path}"
    try:
        yield
    except ModelFileError as error:
        raise ModelFileError(f"{start}: {error}") from error.__cause__
    # A flipped bit can name another compression, a password, or a place before the file's start.
    except (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, RuntimeError, OSError) as error:
        raise ModelFileError(f"{start}: {_DAMAGED}") from error
    # Nodes that were altered can make NumPy and pandas fail in these ways.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelFileError(f"{start}: {_DAMAGED} ({type(error).__name__}: {error})") from error


def _read(file: BinaryIO, trusted: Iterable[str | type], kernel: Any, function: Any) -> SavedModel:
    if not _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC))):
        raise ModelFileError(manifest.NOT_A_MODEL)
    with zipfile.ZipFile(file) as archive:
        if archive.testzip() is not None:
            raise ModelFileError(_DAMAGED)
        header, members = manifest.read(archive), _checksums(archive)
        if odd := sorted(
            name for name, _ in (header.get("members") or {}).items() - members.items()
        ):
            raise ModelFileError(f"{_DAMAGED} ({odd[0]} is missing or has changed)")
        trust = partial(_trust, trusted, header["libraries"])
        builders = {
            "kernel": partial(build_kernel, kernel),
            "function": partial(functions.build, function),
        }
        if header["version"] != 1:
            return _read_sections(archive, trust, builders)
        from bpd_prob.archive import format1

        model = format1.read(archive, header["nodes"], trust(), builders)
    if not records.is_ours(model):
        raise ModelFileError(manifest.NOT_A_MODEL)
    return SavedModel.of(*records.take_apart(model))


def _trust(trusted: Iterable[str | type], libraries: dict[str, str]) -> "Trust":
    # Only a file with third-party objects needs this module, which imports scikit-learn.
    from bpd_prob.archive.foreign import Trust

    return Trust.of(trusted, libraries)


def _read_sections(
    archive: zipfile.ZipFile, trust: Callable[[], "Trust"], builders: nodes.Builders
) -> SavedModel:
    members = set(archive.namelist())

    def listed(folder: str) -> list[Any]:
        return json.loads(archive.read(folder + nodes.NODES))

    def restore(folder: str, these: list[Any], **more: Any) -> Any:
        skops = folder + nodes.FOREIGN
        foreign = trust().load(archive.read(skops)) if skops in members else []
        special = {**builders, "foreign": foreign.__getitem__, **more}
        return nodes.restore(archive, folder, these, special)

    has_training = any(name.startswith(_TRAINING) for name in members)
    training = restore(_TRAINING, listed(_TRAINING)) if has_training else None
    *parts, (kind, *record) = listed(_MODEL)
    if kind != "record":
        raise ModelFileError(manifest.NOT_A_MODEL)
    return restore(
        _MODEL,
        [*parts, ["estimator", *record]],
        estimator=SavedModel.of,
        training=lambda number: None if training is None else training[number],
    )
