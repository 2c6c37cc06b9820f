"""Every public name says what it does, and what each of its parameters means."""

import dataclasses
import doctest
import inspect
import re
import subprocess
import sys
from functools import cached_property

import pytest

import gpureg as gr
import gpureg.sklearn
from gpureg.models.parameters import SHARED, documented

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (gr, gr.datasets, gr.sklearn)
    for name in module.__all__
}
FUNCTIONS = {name: each for name, each in PUBLIC.items() if inspect.isfunction(each)}
CLASSES = {name: each for name, each in PUBLIC.items() if inspect.isclass(each)}
# These read, write or arrange, and have no statistical method to cite.
UTILITIES = {"gpureg.compare", "gpureg.csv", "gpureg.export", "gpureg.load"}


def members_of(cls):
    """Return the public methods and properties that gpureg gives a class, inherited or not."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("gpureg"):
            found |= vars(base)
    kinds = property | cached_property | classmethod | staticmethod
    return {
        name: each
        for name, each in found.items()
        if not name.startswith("_") and (inspect.isfunction(each) or isinstance(each, kinds))
    }


MEMBERS = {
    f"{owner}.{name}": member
    for owner, cls in CLASSES.items()
    for name, member in members_of(cls).items()
}
CONSTRUCTED = {
    name: cls
    for name, cls in CLASSES.items()
    if not dataclasses.is_dataclass(cls) and not issubclass(cls, Exception)
}
METHODS = {
    name: getattr(each, "__func__", each)
    for name, each in MEMBERS.items()
    if not isinstance(each, property | cached_property)
}


def each_of(things):
    return pytest.mark.parametrize("thing", list(things.values()), ids=list(things))


def section(thing, heading):
    """Return the text under one heading of a NumPy-style docstring, or "" if there is none."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(thing.__doc__ or ""), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True)).get(heading, "")


def described(thing, heading):
    """Return the names in a section that have a description under them, in order."""
    entries = re.findall(r"^(\S.*?)(?: : .*)?\n    \S", section(thing, heading), re.M)
    return [name.lstrip("*") for entry in entries for name in entry.split(", ")]


@each_of(FUNCTIONS | CLASSES | MEMBERS)
def test_it_begins_with_a_sentence(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    assert text.partition("\n\n")[0].endswith(".")
    assert not [line for line in text.splitlines() if re.fullmatch(r"\{\w+(, \w+)*\}", line)]


@each_of(FUNCTIONS | CONSTRUCTED | METHODS)
def test_each_parameter_is_described_in_order(thing):
    names = [name for name in inspect.signature(thing).parameters if name not in ("self", "cls")]
    assert described(thing, "Parameters") == names


@each_of({name: cls for name, cls in CLASSES.items() if dataclasses.is_dataclass(cls)})
def test_each_field_is_described(thing):
    fields = {field.name for field in dataclasses.fields(thing) if not field.name.startswith("_")}
    # A public base class describes the fields that are its own.
    bases = [each for each in thing.__mro__ if getattr(gr, each.__name__, None) is each]
    attributes = {name for each in (thing, *bases) for name in described(each, "Attributes")}
    assert fields <= attributes
    assert all(hasattr(thing, name) for name in attributes - fields)


@each_of(FUNCTIONS)
def test_a_function_says_what_it_returns(thing):
    assert section(thing, "Returns").strip()


@each_of({name: each for name, each in FUNCTIONS.items() if name not in UTILITIES})
def test_a_method_has_a_source(thing):
    assert re.search(r"\b(19|20)\d\d\b", section(thing, "References"))


@each_of(FUNCTIONS | CONSTRUCTED)
def test_there_is_an_example_with_an_answer(thing):
    """pytest runs the examples, by --doctest-modules."""
    examples = doctest.DocTestParser().get_examples(section(thing, "Examples"))
    assert any(example.want and not example.options.get(doctest.SKIP) for example in examples)


def test_results_return_exported_types():
    fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
    returned = fit.predict_interval([4]), fit.influence(), fit.test("x1"), fit.summary()
    assert [type(each) for each in returned] == [gr.Interval, gr.Influence, gr.Test, gr.Summary]
    assert type(gr.csv("rows.csv")) is gr.CsvFile


def test_shared_text_goes_into_classes_methods_and_properties():
    @documented
    class Model:
        """A model.

        {weights, new_offset}
        """

        @documented
        def method(self):
            """A method.

            {level}
            """

        @documented
        @property
        def member(self):
            """A property.

            {seed}
            """

    assert inspect.getdoc(Model) == f"A model.\n\n{SHARED['weights']}\n{SHARED['new_offset']}"
    assert inspect.getdoc(Model.method) == f"A method.\n\n{SHARED['level']}"
    assert inspect.getdoc(Model.member) == f"A property.\n\n{SHARED['seed']}"


def test_it_runs_without_docstrings():
    code = "import gpureg as gr; print(gr.ols.__doc__, gr.ols([0, 1, 2], [1, 3, 4]).nobs)"
    printed = subprocess.check_output([sys.executable, "-B", "-OO", "-c", code], text=True)
    assert printed.split() == ["None", "3"]
