"""Fixtures for tests of the built `headrace` command, which HEADRACE_BIN names."""

import functools
import os
import signal
from pathlib import Path

import checkpoints
import huggingface_hub
import pytest
import torch
from jobs import Job

from server import headrace_binary


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "mpi: needs a build with Open MPI")
    config.addinivalue_line("markers", "ucx: needs a build with UCX")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    for marker, library in ("mpi", "Open MPI"), ("ucx", "UCX"):
        if item.get_closest_marker(marker):
            plug_in = Path(headrace_binary()).parents[1] / f"lib/libheadrace_{marker}.so"
            if not plug_in.exists():
                pytest.skip(f"needs a build with {library}")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """`tiny_checkpoint(name)` is the folder of a model in configs.py. Tests share it, so copy it to change it."""
    return functools.cache(lambda name: checkpoints.write_tiny(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def oracles(tiny_checkpoint):
    """`oracles(name, device)` is the Oracle of that tiny checkpoint."""
    from oracle import Oracle  # The import takes seconds, which most tests need not spend.

    return functools.cache(lambda name, device: Oracle(tiny_checkpoint(name), device))


@pytest.fixture(scope="session")
def shared_dir():
    """The folder of published configs and tokenizers."""
    if "HEADRACE_SHARED_DIR" not in os.environ:
        pytest.skip("HEADRACE_SHARED_DIR is not set")
    return Path(os.environ["HEADRACE_SHARED_DIR"])


@pytest.fixture(scope="session")
def real_model():
    """The Hugging Face id of a small instruct model."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    return name


@pytest.fixture
def job(tmp_path):
    """For a server that is started with its `env`."""
    (tmp_path / "job").mkdir()
    job = Job(tmp_path / "job")
    yield job
    for process in job.processes():
        os.kill(process, signal.SIGKILL)
