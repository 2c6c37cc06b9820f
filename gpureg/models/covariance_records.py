"""A fit's covariance, to and from its record in the saved format."""

from gpureg.inference.coefficients import Covariance
from gpureg.inference.satterthwaite import Moments, Satterthwaite
from gpureg.models.records import host
from gpureg.storage.archive import Record, array, count, field, items, optional_array


def covariance_record(covariance: Covariance) -> Record:
    record = {
        "name": covariance.name,
        "description": covariance.description,
        "middle": host(covariance.middle),
        "unknown": host(covariance.unknown),
        "df": covariance.df,
        "notes": list(covariance.notes),
    }
    if covariance.n_ways:
        record["n_ways"] = covariance.n_ways
    if own := covariance.satterthwaite:
        record["satterthwaite"] = own._asdict() | {"moments": own.moments and own.moments._asdict()}
    return record


def read_covariance(record: Record, size: int) -> Covariance:
    return Covariance(
        field(record, "name", str),
        field(record, "description", str),
        optional_array(record, "middle", size, size),
        optional_array(record, "unknown", None, size),
        None if record["df"] is None else count(record, "df", 1),
        items(record, "notes", str),
        _read_satterthwaite(record["satterthwaite"], size) if "satterthwaite" in record else None,
        count(record, "n_ways", 1) if "n_ways" in record else 0,
    )


def _read_satterthwaite(record: Record, size: int) -> Satterthwaite:
    n_links, own, moments = count(record, "n_links", 1), record["moments"], None
    if own is not None:
        moments = Moments(
            array(own, "signs", n_links),
            array(own, "total", 1, size, size),
            array(own, "own", 1, None, size, size),
            array(own, "alone", 1, None, size, size),
            array(own, "links", 1, None, n_links, size),
            array(own, "heavy", 1, None, n_links, size),
        )
    return Satterthwaite(array(record, "coefficients", size), n_links, moments)
