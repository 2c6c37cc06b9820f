"""Builds the site from these pages and the docstrings: sphinx-build -W docs build/site"""

import dataclasses
import re
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))

import gpureg  # noqa: E402

project, release = "gpureg", gpureg.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
html_theme, html_title = "furo", f"gpureg {release}"
html_show_copyright = html_copy_source = False

myst_heading_anchors = 3
# An option's value must be fit to copy, with its straight quotes.
smartquotes = False
# In a docstring, `name` is code, and a link if there is such an object.
default_role = "py:obj"
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": "object, BaseEstimator"}
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

# The order of the contents. Any other page comes after these.
ORDER = [
    *("guide", "formulas", "data", "sparse", "gpu"),
    *("panels", "clusters", "families", "multinomial", "questions"),
    *("selection", "penalised", "rolling", "sklearn"),
    *("api", "reference/index", "migrating", "method", "limits", "format"),
]
# These pages are files at the top of the repository.
FROM_THE_TOP = {"index": "README.md", "changelog": "CHANGELOG.md"}


def contents():
    pages = {path.stem for path in DOCS.glob("*.md")} - {"index"} | {"reference/index"}
    ordered = [page for page in ORDER if page in pages] + sorted(pages - set(ORDER))
    return "\n".join(["", "```{toctree}", ":hidden:", *ordered, "```", ""])


def read_page(app, page, source):
    """Let the pages be plain Markdown, with links that also work on a code host."""
    if page in FROM_THE_TOP:
        path = DOCS.parent / FROM_THE_TOP[page]
        app.env.note_dependency(str(path))
        text = path.read_text(encoding="utf-8")
        source[0] = re.sub(r"\]\((?!\w+:|#)", "](../", text).replace("](../docs/", "](")
    for name, file in FROM_THE_TOP.items():
        source[0] = source[0].replace(f"](../{file}", f"]({name}.md")
    # MyST would take any other Markdown file for a page of the site.
    source[0] = re.sub(r"\[([^]]+)\]\((\.\./[^)]+\.md)\)", r"{download}`\1 <\2>`", source[0])
    if page == "index":
        source[0] += contents()


def skip_foreign(app, kind, name, member, skip, options):
    """Leave out the members that come from scikit-learn or from Python's exceptions."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    module = getattr(function, "__module__", None) or ""
    return True if kind == "class" and not module.startswith("gpureg") else None


def hide_fields(app, kind, name, thing, options, signature, returned):
    """Users do not construct results, so their private fields are no part of a signature."""
    return ("", None) if kind == "class" and dataclasses.is_dataclass(thing) else None


def setup(app):
    app.connect("autodoc-process-signature", hide_fields, priority=400)
    app.connect("source-read", read_page)
    app.connect("autodoc-skip-member", skip_foreign)
