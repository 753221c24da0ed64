"""A file's bytes: what its name says that they are, unpacking them, and replacing them safely."""

import lzma
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

import pyarrow as pa

from bpd_prob.data.names import listing

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz", ".zip": "zip"}
COMPRESSIONS |= {".gzip": "gzip", ".bzip2": "bz2", ".zstd": "zstd"}
PARQUET = (".parquet", ".parq", ".pq")
FEATHER = (".feather", ".arrow", ".ipc")
EXCEL = (".xlsx", ".xlsm")
JSON_LINES = (".jsonl", ".ndjson")
# Stata, SPSS and SAS, each with the ending of pyreadstat's function.
STATISTICAL = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".por": "por", ".xpt": "xport"}
STATISTICAL[".sas7bdat"] = "sas7bdat"
UNSUPPORTED = (
    *(".xls", ".xlsb", ".ods", ".numbers", ".json", ".xml", ".html", ".pdf", ".rds", ".rda"),
    *(".rdata", ".mat", ".npy", ".npz", ".pkl", ".h5", ".nc", ".orc", ".db", ".sqlite", ".dbf"),
    *(".tar", ".tgz", ".7z", ".rar", ".lz4", ".lzma", ".br", ".avro"),
)

FORMATS = "a Parquet, Feather, .xlsx, JSON Lines, Stata, SPSS or SAS file"


def compression_of(path: Path) -> str | None:
    return COMPRESSIONS.get(path.suffix.lower())


def ending_of(path: Path) -> str:
    """The ending that names a file's format, in lower case.

    >>> ending_of(Path("Wages.TSV.GZ"))
    '.tsv'
    """
    return (Path(path.stem) if compression_of(path) else path).suffix.lower()


def is_parquet(path: Path) -> bool:
    """Whether a file is Parquet as it lies, as is Hive's `000000_0` or pandas' `a.parquet.gzip`."""
    if path.suffix.lower() in PARQUET:
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" and bool(file.seek(-4, 2)) and file.read() == b"PAR1"


def member_of(path: Path) -> str:
    """The name of the one file in a zip archive."""
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files of its own.
        names = [i.filename for i in archive.infolist() if not i.is_dir()]
        names = [name for name in names if not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files ({listing(names)}); unpack the one to read")
    return names[0]


def open_bytes(path: Path) -> IO[bytes]:
    """A stream of the file's bytes, uncompressed."""
    compression = compression_of(path)
    if compression == "zip":
        with zipfile.ZipFile(path) as archive:
            return archive.open(member_of(path))
    return lzma.open(path) if compression == "xz" else pa.input_stream(path, compression)


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is whole and on the disk."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it exists and is not a regular file")
    # Not tempfile, whose files only their owner may read.
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except PermissionError as error:
        raise PermissionError(
            f"cannot write {path}: it is open in another program, or read-only; close it there, "
            "or choose another name"
        ) from error
    finally:
        draft.unlink(missing_ok=True)
