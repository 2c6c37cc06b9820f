"""Loops that are written once, and run by Python until their compiled form has been loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

# Lets sums be reordered and fused with products, and keeps the meaning of NaN and infinity.
REORDER = {"reassoc", "contract"}


@dataclass(eq=False)
class Loop:
    function: Any
    options: dict[str, Any]
    on_arrays: Any = None
    loaded: Any = None
    _versions: dict[bool, Any] = field(default_factory=dict)

    def __call__(self, *arguments: Any) -> Any:
        if self.loaded:
            return self.loaded(*arguments)
        with np.errstate(all="ignore"):
            return self.version()(*arguments)

    def version(self, kernel: Any = None) -> Any:
        """Return a copy that calls the same version of every other loop.

        It is compiled if `kernel`, the compiler's decorator, is given.
        """
        compiled = kernel is not None
        if not compiled and self.on_arrays:
            return self.on_arrays
        if compiled not in self._versions:
            code, scope = self.function.__code__, dict(self.function.__globals__)
            for name in code.co_names:
                if isinstance(scope.get(name), Loop):
                    scope[name] = scope[name].version(kernel)
            copy = FunctionType(code, scope)
            self._versions[compiled] = kernel(**self.options)(copy) if compiled else copy
        return self._versions[compiled]


def loop(on_arrays: Any = None, **options: Any) -> Callable[[Any], Loop]:
    """`options` are Numba's. Python runs `on_arrays` instead, if NumPy has the whole operation."""
    return lambda function: Loop(function, options, on_arrays)


def compile_for(kernel: Any, signature: Any) -> None:
    """Load or compile one version of a kernel. Other types still get theirs on first use."""
    if hasattr(kernel, "compile"):  # Not with NUMBA_DISABLE_JIT.
        kernel.compile(signature)


def load(signatures: dict[Loop, str], kernel: Any) -> None:
    """Switch all of these to their compiled form, or none if one fails to load."""
    for each, signature in signatures.items():
        compile_for(each.version(kernel), signature)
    for each in signatures:
        each.loaded = each.version(kernel)
