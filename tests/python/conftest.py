import os
import sys

import pytest
import torch

from heed._library import _library

if not _library.heed_has_cuda():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the examples in the docs take a GPU if they see one
sys.modules["fla"] = None  # or transformers, our reference, would hand its delta rule to that library
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU, or a build without CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tensors are small, and tests may run side by side
