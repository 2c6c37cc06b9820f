"""What a training set predicts where it leaves a model undetermined, as for a level that it lacks.

Of all the models that fit it equally well, the one whose terms vary least over all the rows is
taken. A term's variation is what the terms that it needs leave of it, so the choice does not depend
on the baseline or the coding of a factor. A level that was not seen gets the average of the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpureg.backend.decompose import qr_upper
from gpureg.backend.place import Array
from gpureg.linalg.factor import column_norms
from gpureg.linalg.rank import without_aliased
from gpureg.search.condensed import Condensed

_NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Tiebreak:
    """`whole` has all the rows. Each term has its `columns`, and `needs` some earlier terms."""

    whole: Condensed
    columns: Sequence[range]
    needs: Mapping[int, frozenset[int]]

    @cached_property
    def _norms(self) -> Array:
        return np.where(self.whole.varies, self.whole.spreads[:-1], 1.0)

    @cached_property
    def _unit_rows(self) -> Array:
        return np.where(self.whole.varies, self.whole.rows[:, :-1] / self._norms, 0.0)

    def change(self, slopes: Array, null_space: Array) -> Array:
        """Return the combination of the columns of `null_space` to add to `slopes`.

        Those columns span the changes in the slopes that the training rows cannot detect.
        """
        norms = self._norms
        basis, upper = np.linalg.qr(null_space * norms[:, None])
        parts = self._parts(np.column_stack([basis, slopes * norms]))
        left, values, right = np.linalg.svd(parts[:, :-1], full_matrices=False)
        # The other directions change no row's prediction.
        kept = values > _NEGLIGIBLE
        return np.linalg.solve(upper, -(parts[:, -1] @ left[:, kept] / values[kept]) @ right[kept])

    def least_squares(self, training: Condensed, intercept: bool) -> Array:
        """Return the intercept and slopes of the model of all terms."""
        rows = training.as_modelled(intercept)
        norms = column_norms(rows)
        norms = np.where(norms > 0, norms, 1.0)
        noise = np.minimum(training.noise / norms, 2.0)[:-1]
        inverse, effects, _, dependence = without_aliased(qr_upper(rows / norms), noise)
        slopes = inverse @ effects * (norms[-1] / norms[:-1])
        if dependence is not None:
            null_space = dependence[:, inverse.diagonal() == 0] / norms[:-1, None]
            slopes += null_space @ self.change(slopes, null_space)
        return np.append(training.intercept_of(slopes) if intercept else 0.0, slopes)

    def _parts(self, models: Array) -> Array:
        """Return rows whose cross-products are those of the models' terms, each by itself."""
        rows, parts = self._unit_rows, [np.zeros((0, models.shape[1]))]
        for term, own in reversed(list(enumerate(self.columns))):
            if not models[own].any():
                continue
            alone = rows[:, own]
            if lower := [j for other in self.needs.get(term, ()) for j in self.columns[other]]:
                shared = np.linalg.lstsq(rows[:, lower], alone, rcond=_NEGLIGIBLE)[0]
                alone = alone - rows[:, lower] @ shared
                models[lower] += shared @ models[own]
            parts.append(qr_upper(alone) @ models[own])
        return np.vstack(parts)
