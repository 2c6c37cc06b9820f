"""The profiles of a fit's inputs, to and from the saved format."""

from collections.abc import Mapping

import numpy as np

from gpureg.data.design.profile import Profile
from gpureg.models.records import LEVEL_TYPES
from gpureg.storage.archive import Record, array, field, items


def profiles_record(profiles: Mapping[str, Profile]) -> Record:
    return {
        "names": list(profiles),
        "levels": [each.levels and list(each.levels) for each in profiles.values()],
        "numbers": np.array([each[1:] for each in profiles.values()], dtype=float),
    }


def read_profiles(record: Record | None) -> dict[str, Profile] | None:
    if record is None:
        return None
    names = items(record, "names", str)
    numbers = array(record, "numbers", len(names), len(Profile._fields) - 1).tolist()
    levels = [
        each and items({"levels": each}, "levels", *LEVEL_TYPES)
        for each in field(record, "levels", list)
    ]
    return {
        name: Profile(own, mean, least, most, bool(is_binary), bool(is_date))
        for name, own, (mean, least, most, is_binary, is_date) in zip(
            names, levels, numbers, strict=True
        )
    }
