"""Two threads may make their first calls at once, and so import modules at once.

Python locks a module before it imports the module's package. If that package imports the module
in another thread just then, one of the two fails with a deadlock error.
"""

import ast
from pathlib import Path

import gpureg as gr

ROOT = Path(gr.__file__).parent


def imported(nodes):
    """Yield what import statements name, in their order. `from a import b` names a and a.b."""
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_package_imports_its_own_modules():
    # The estimators are imported by their package's name, and the errors with gpureg itself.
    entries = {ROOT / "__init__.py", ROOT / "sklearn/__init__.py"}
    for path in set(ROOT.rglob("__init__.py")) - entries:
        own = ".".join(path.parent.relative_to(ROOT.parent).parts) + "."
        names = imported(ast.parse(path.read_bytes()).body)
        assert not [name for name in names if name.startswith(own)], path


def test_a_package_of_scipy_is_imported_before_its_modules():
    for path in ROOT.rglob("*.py"):
        names = list(imported(ast.walk(ast.parse(path.read_bytes()))))
        for at, name in enumerate(names):
            if name.startswith("scipy."):
                assert ".".join(name.split(".")[:2]) in names[: at + 1], f"{name} in {path}"
