"""A family in the saved format."""

from dataclasses import replace

from gpureg.errors import DataError
from gpureg.likelihood.families.base import Family
from gpureg.likelihood.families.names import FAMILIES, family_of
from gpureg.likelihood.families.negative_binomial import NegativeBinomial
from gpureg.likelihood.families.power import Tweedie
from gpureg.storage.archive import Record, field


def family_record(family: Family) -> Record:
    """A link other than the default is part of the name, so that no reader can overlook it."""
    link = family.link.name
    record: Record = {"family": family.name if link == family.links[0] else f"{family.name}/{link}"}
    if isinstance(family, Tweedie):
        record["power"] = family.power
    if isinstance(family, NegativeBinomial):
        record |= {name: getattr(family, name) for name in ("theta", "theta_se", "estimates_theta")}
    return record


def read_family(record: Record) -> Family:
    name, _, link = field(record, "family", str).partition("/")
    if name not in FAMILIES:
        raise DataError("its family is not known.")
    if not isinstance(FAMILIES[name], NegativeBinomial):
        return family_of(name, link or None, record.get("power"))
    family = family_of(name, link or None, theta=field(record, "theta", float))
    assert isinstance(family, NegativeBinomial)
    se, is_estimated = field(record, "theta_se", float), field(record, "estimates_theta", bool)
    return replace(family, theta_se=se, estimates_theta=is_estimated)
