import native
import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def _seed(request):
    if "unseeded" in request.node.name:
        torch.seed()
    else:
        torch.manual_seed(2718)


@pytest.fixture
def rng():
    return np.random.default_rng(31)


@pytest.fixture(scope="session")
def clib(tmp_path_factory):
    return native.Library(tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="session")
def vocabulary_logits():
    generator = torch.Generator().manual_seed(5)
    logits = 3 * torch.randn(24, 4000, generator=generator)
    return logits, torch.randint(4000, (24,), generator=generator)
