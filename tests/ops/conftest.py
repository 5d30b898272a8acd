"""Tests of the delta-rule library in the build folder whose executable HEADRACE_BIN names."""

import os
import sys
from pathlib import Path

import pytest
import torch

BUILD = Path(os.environ["HEADRACE_BIN"]).parents[1]
sys.path.insert(0, str(BUILD / "python"))

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def build_dir():
    return BUILD


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
