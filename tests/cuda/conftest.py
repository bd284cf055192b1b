"""Each test here runs twice: on the emulator, and, marked `cuda`, on a GPU if there is one."""

import zlib

import pytest
import torch

from fastrl.cuda import find_gpu, missing


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are tiny, and threads that wait for each other crawl on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.cuda)])
def device(request):
    """Pass it as a buffer's `device=`. Its tensors are on `device.place`."""
    if request.param == "gpu":
        if lacks := missing():
            pytest.skip(", and ".join(lacks))
        return find_gpu("cuda")
    pytest.importorskip("fastrl._cuda", reason="fastrl was built without the CUDA toolkit")
    from fastrl.cuda.devices import Emulator

    return Emulator(seed=zlib.crc32(request.node.name.encode()))
