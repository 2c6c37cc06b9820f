"""What a file's name says of its format and its compression. Its bytes are never sniffed."""

import os
from typing import Any, Literal

from gpureg.errors import DataError

# As Arrow names the codecs.
_CODECS = {
    ".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4",
}  # fmt: skip
Format = Literal["CSV", "Parquet", "Arrow"]
_FORMATS: dict[str, Format] = {
    # Dask calls its CSV files 0.part, 1.part and so on.
    **dict.fromkeys([".csv", ".tsv", ".tab", ".part"], "CSV"),
    **dict.fromkeys([".parquet", ".pq", ".parq"], "Parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "Arrow"),
}
_OTHER_PACKING = (".xz", ".lzma", ".zip", ".tar", ".tgz", ".7z", ".br", ".snappy", ".deflate")
OTHER_FORMATS = (
    ".xlsx", ".xlsm", ".xls", ".ods", ".json", ".jsonl", ".ndjson", ".avro", ".orc", ".dta",
    ".sav", ".sas7bdat", ".xpt", ".rds", ".rda", ".rdata", ".fst", ".pkl", ".pickle", ".npy",
    ".npz", ".h5", ".hdf5", ".mat", ".db", ".duckdb", ".sqlite",
)  # fmt: skip


class EmptyFileError(DataError):
    """A file has not even a header."""


def codec_of(path: str) -> str | None:
    return _CODECS.get(os.path.splitext(path)[1].lower())


def suffix_of(path: str) -> str:
    """Return the end of a name, before that of any codec: ".csv" for a.CSV.gz."""
    return os.path.splitext(os.path.splitext(path)[0] if codec_of(path) else path)[1].lower()


def named_format(path: str) -> Format | None:
    """Return the format that a name states, even if it is packed in a way that cannot be read."""
    stem, suffix = os.path.splitext(path)
    return _FORMATS.get(suffix_of(stem if suffix.lower() in _OTHER_PACKING else path))


def format_of(path: str) -> Format:
    """Return "Parquet" or "Arrow", or else "CSV", which text may be under any name."""
    named, suffix = named_format(path), suffix_of(path)
    # In a name such as a.parquet.snappy, the codec is that of the pages.
    if named and named != "CSV" and suffix != ".zip":
        return named
    if suffix in _OTHER_PACKING:
        raise DataError(
            f"{path} is packed as {suffix}, and the supported kinds of compression are .gz, .bz2, "
            ".zst and .lz4. Use one of those, or none."
        )
    if suffix in OTHER_FORMATS:
        raise DataError(
            f"{path} is neither CSV, Parquet nor Arrow. Use one of those formats, or a data frame."
        )
    return "CSV"


def unpacked(path: str) -> Any:
    """Open a file as an Arrow stream of its uncompressed bytes."""
    import pyarrow as pa

    return pa.input_stream(pa.OSFile(os.fsencode(path)), compression=codec_of(path))
