"""A file as a Dask DataFrame, which workers read by the same rules as any other file."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from bpd_prob.data.delimited import DelimitedFile
from bpd_prob.data.tables import ParquetFile, open_table


def read_on_workers(path: Path, encoding: str = "utf-8", block_bytes: int = 2**26) -> Any:
    """The cells of a text file, a Parquet file or a folder of them, which every worker can open.

    Text is cut at line ends, so a quoted cell that holds a line break may be refused.
    """
    import dask
    import dask.dataframe as dd
    from dask.bytes import read_bytes

    path = path.expanduser().absolute()
    table = None if path.is_dir() else open_table(path, encoding)
    if table is None or isinstance(table, ParquetFile):
        return dd.read_parquet(path, index=False)
    if not isinstance(table, DelimitedFile) or table.is_compressed or not _has_plain_lines(table):
        raise ValueError(
            f"{path.name} cannot be shared out among workers: save it as Parquet, or as "
            "uncompressed UTF-8 text"
        )
    _, (blocks,) = read_bytes([str(path)], delimiter=b"\n", blocksize=block_bytes, sample=False)
    # Counting the lines first lets an error name its row in the whole file.
    counts = dask.compute(*(block.count(b"\n") for block in blocks[:-1]))
    read = dask.delayed(table.read_block)
    parts = [read(*pair) for pair in zip(blocks, accumulate(counts, initial=0), strict=True)]
    return dd.from_delayed(parts, meta=table.read_block(b"", 0))


def _has_plain_lines(table: DelimitedFile) -> bool:
    return "\n".encode(table.encoding) == b"\n"
