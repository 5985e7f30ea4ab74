import functools
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import checkpoints
import gpus
import hosts
import quantised_layers
import texts

# The references are too small to gain from threads, which spin after each operation on the ranks' cores.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def commands_start_quickly():
    with pytest.MonkeyPatch.context() as patch:
        # Container images often set this, and then each of some hundred processes compiles moiety anew.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("without_torch")), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """name -> (folder, reference model). The folder is shared: do not change it."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, checkpoints.remember_logits(checkpoints.write(name, folder))

    return write


@pytest.fixture(scope="session")
def quantised_layer(tmp_path_factory):
    """format -> (folder, the floats that its layer stands for). The folder is shared: do not change it."""

    @functools.cache
    def write(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, quantised_layers.write(kind, folder)

    return write


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name: shutil.copytree(written(name)[0], tmp_path / name)


@pytest.fixture(scope="module")
def gpu():
    if not gpus.IS_THERE:
        pytest.skip("there is no GPU, and the emulator is not built: it needs nvcc")
    with pytest.MonkeyPatch.context() as patch:
        if not gpus.IS_REAL:
            patch.setenv("MOIETY_CUDA_DRIVER", gpus.DRIVER)
        yield


@pytest.fixture
def three_hosts():
    if not hosts.are_possible():
        pytest.skip("network namespaces need root and iproute2")
    with hosts.Hosts(3) as made:
        yield made


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    texts.write_byte_model(folder)
    return folder
