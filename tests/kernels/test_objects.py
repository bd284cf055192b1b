"""Misusing a native object raises, where plain pybind11 would crash."""

import pickle

import pytest
from reference_dense import identity_layer

from fastrl._core import EpisodeTracker, Mlp


def test_object_that_skipped_init_is_refused():
    with pytest.raises(TypeError, match="__init__"):
        Mlp.__new__(Mlp).forward([])
    with pytest.raises(TypeError, match="__init__"):
        EpisodeTracker.__new__(EpisodeTracker).restart()


def test_object_of_another_class_is_refused():
    with pytest.raises(TypeError, match="self is not"):
        Mlp.forward(EpisodeTracker(1), [])


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_pickling_is_refused(protocol):
    for native in (Mlp(*identity_layer(1)), EpisodeTracker(1)):
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(native, protocol)
