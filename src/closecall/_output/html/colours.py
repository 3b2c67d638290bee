"""Errors as colours: pale within the limit, hot beyond it. Lightness alone tells them apart."""

import base64
import math
from io import BytesIO

import numpy as np
from PIL import Image, ImageColor

from ..._arrays.convert import Array
from ..._messages import html as words
from .fields import BOUNDLESS

_EQUAL, _OUTSIDE, _NOT_FINITE = "#f7f9fb", "#ffffff", "#4a148c"
_WITHIN = {1 / 16: "#e6edf4", 1 / 4: "#d6e2ee", 1.0: "#bfd2e6"}
# From ColorBrewer's YlOrRd.
_OVER = ("#feb24c", "#fd8d3c", "#fc4e2a", "#e31a1c", "#800026")


class Colours:
    """The hot end is stretched to the worst error, so that a tile shows on a bad background."""

    def __init__(self, worst: Array) -> None:
        # In sigma, a boundless error has been divided by a limit of up to ten.
        top = float(worst[worst < BOUNDLESS / 100].max(initial=1))
        growth = max(2.0, top ** (1 / len(_OVER)))
        self._over = [float(f"{growth**power:.0e}") for power in range(1, len(_OVER))]
        self._highest = float(worst[np.isfinite(worst)].max(initial=0))
        # The most that each colour stands for.
        self._edges = [0, *_WITHIN, *self._over, 2 * BOUNDLESS, math.inf]
        self._has_non_finite = bool(np.isinf(worst).any())

    def image(self, cells: Array) -> str:
        """A pixel for each cell, as a data URL. NaN is a cell past the end of the array."""
        image = Image.fromarray(np.searchsorted(self._edges, cells).astype(np.uint8))
        palette = (_EQUAL, *_WITHIN.values(), *_OVER, _NOT_FINITE, _OUTSIDE)
        image.putpalette([part for colour in palette for part in ImageColor.getrgb(colour)])
        image.save(png := BytesIO(), "PNG", optimize=True)
        return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()

    def legend(self, is_integer: bool) -> list[tuple[list[str], str]]:
        if is_integer:
            return [([_EQUAL], words.EQUAL), ([_OVER[-1]], words.DIFFERENT)]
        over = zip(_OVER, (1.0, *self._over), strict=True)
        return [
            ([_EQUAL], words.EQUAL),
            (list(_WITHIN.values()), words.WITHIN),
            *(([colour], words.over(times)) for colour, times in over if self._highest > times),
            *[([_NOT_FINITE], words.NOT_FINITE)] * self._has_non_finite,
        ]
