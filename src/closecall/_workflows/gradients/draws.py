"""Random directions, from a generator of our own."""

import torch
from torch import Tensor


class RandomDirections:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def sizes(self, count: int) -> Tensor:
        """From 0.5 to 1, so that no element hides; in six bits, which every format holds."""
        steps = torch.randint(32, 64, (count,), generator=self._generator, device="cpu")
        return steps.double() / 64

    def signs(self, count: int) -> Tensor:
        return torch.randint(2, (count,), generator=self._generator, device="cpu").double() * 2 - 1

    def signed(self, count: int) -> Tensor:
        return self.sizes(count) * self.signs(count)

    def ragged(self, count: int) -> Tensor:
        """Signed, and with all their bits, so that products with them are rounded."""
        size = torch.rand(count, generator=self._generator, dtype=torch.float64, device="cpu")
        return (1 + size) / 2 * self.signs(count)
