import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))  # for the planted faults


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
