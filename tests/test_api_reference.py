"""The docstrings from which the API reference is made agree with the code."""

import builtins
import inspect
import runpy
from pathlib import Path

import pytest

import fastrl
from fastrl.checkpoint.state import assigns

API = runpy.run_path(Path(__file__).parents[1] / "docs/api.py")
ENTRIES = [entry for module in API["MODULES"] for entry in API["entries_of"](module)]


def names_in(section):
    return sorted(name.lstrip("*") for names in section for name in names.split(", "))


def test_the_page_is_current():
    assert API["page"]() == API["PAGE"].read_text("utf-8"), "run docs/api.py"
    assert API["MEMBERS"].keys() <= {entry.name for entry in ENTRIES}


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_a_docstring_has_the_arguments_result_and_errors_that_the_code_has(entry):
    docstring, signature = entry.docstring, entry.signature
    assert docstring.short_description
    assert not docstring.short_description.startswith(f"{entry.name}(")  # A dataclass's own.
    if signature is not None:
        assert names_in(entry.section("param")) == sorted(signature.parameters)
    if signature is not None and not inspect.isclass(entry.value):
        assert bool(docstring.returns) == (signature.return_annotation is not None)
    for name in names_in(entry.section("attribute")):
        declared = (vars(base).get("__annotations__", {}) for base in entry.value.__mro__)
        assert (
            hasattr(entry.value, name)
            or assigns(entry.value, name)
            or any(name in x for x in declared)
        )
    for error in docstring.raises:
        assert issubclass(
            getattr(fastrl, error.type_name, None) or getattr(builtins, error.type_name), Exception
        )
