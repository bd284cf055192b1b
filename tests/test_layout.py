"""Rules of the source's structure that the layer check cannot see."""

import ast
import importlib
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import Generic, Protocol

import fastrl

PACKAGE = Path(fastrl.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))


def module_name(path):
    return ".".join(("fastrl", *path.relative_to(PACKAGE).with_suffix("").parts))


def test_no_package_has_more_than_18_files():
    assert max(Counter(path.parent for path in SOURCES).values()) <= 18


def test_no_module_is_named_in_a_string():
    modules = {module_name(path) for path in SOURCES}
    named = [
        (path.name, node.value)
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if modules & set(re.findall(r"fastrl(?:\.\w+){2,}(?=:|$)", node.value))
    ]
    assert not named


def members_of(base):
    own = (each for each in reversed(base.__mro__) if each not in (object, Generic, Protocol))
    return {name: each for each in own for name in (*vars(each), *each.__annotations__)}


def test_no_class_depends_on_the_order_of_its_bases():
    classes = [
        getattr(importlib.import_module(module_name(path)), node.name)
        for path in SOURCES
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef) and len(node.bases) > 1
    ]
    assert fastrl.config.MAMLConfig in classes
    for each in classes:
        bases = (members_of(base) for base in each.__bases__)
        for one, other in itertools.combinations(bases, 2):
            contested = {name for name in one.keys() & other.keys() if one[name] is not other[name]}
            bookkeeping = {"__annotations__", "__dict__", "__weakref__"}
            assert not contested - vars(each).keys() - bookkeeping, each
