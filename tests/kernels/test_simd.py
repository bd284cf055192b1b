"""Choosing a SIMD variant."""

import os
import subprocess
import sys

import pytest

from fastrl import _core


def variant_at_import(setting):
    code = "from fastrl import _core; print(_core.simd_variant())"
    environment = {**os.environ, "FASTRL_SIMD": setting}
    command = [sys.executable, "-P", "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_fastest_variant_is_the_default():
    assert variant_at_import("").stdout.strip() == _core.simd_variants()[-1]


def test_environment_overrides_the_default():
    slowest = _core.simd_variants()[0]
    assert variant_at_import(slowest).stdout.strip() == slowest


def test_bad_setting_lists_the_choices():
    result = variant_at_import("sse9")
    assert result.returncode == 1
    assert "FASTRL_SIMD='sse9'" in result.stderr
    assert ", ".join(_core.simd_variants()) in result.stderr


@pytest.mark.usefixtures("each_variant")
def test_variant_that_cannot_run_is_refused_and_changes_nothing(request):
    for name in {"avx2", "avx512", "avx512bf16", "neon"} - set(_core.simd_variants()):
        with pytest.raises(ValueError, match=name):
            _core.use_simd_variant(name)
    assert _core.simd_variant() == request.node.callspec.params["each_variant"]
