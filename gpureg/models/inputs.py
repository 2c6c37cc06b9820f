"""The inputs of a fit, as questions name and set them."""

import re
from collections.abc import Callable, Mapping

from gpureg.data.design.profile import WRITTEN, Profile
from gpureg.data.encoding.encoding import Encoding
from gpureg.data.tables.table import OFFSET
from gpureg.formula.expression import Node, column
from gpureg.formula.terms import Formula, plain_numbers, variables_in
from gpureg.inference.settings import Inputs
from gpureg.models.result import EstimationSample

_WRITTEN_OFFSET = re.compile(r"\boffset\s*\(")


def inputs_of(sample: EstimationSample, survey: Callable[[], Mapping[str, Profile]]) -> Inputs:
    """Each column of a matrix counts as an input."""
    columns, encoding = sample.columns, sample.encoding
    texts = {WRITTEN: sample.added_offset, OFFSET: sample.offset}
    if encoding is None:
        terms = tuple((column(name),) for name in columns.names[columns.intercept :])
        encoding = Encoding(Formula(None, terms, columns.intercept))
    elif not sample.added_offset and _WRITTEN_OFFSET.search(sample.formula or ""):
        texts = {WRITTEN: sample.offset}
    return Inputs(encoding, {key: _tree(text) for key, text in texts.items() if text}, survey)


def _tree(text: str | bool) -> Node | None:
    if isinstance(text, bool):
        return None
    return column(text).tree if variables_in(text) == (text,) else plain_numbers(text).tree
