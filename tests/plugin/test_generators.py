import random

import numpy as np

from closecall._plugin import generators


def draw():
    return random.random(), np.random.random()


def test_a_state_is_read_anew_after_each_draw_and_gives_the_same_draws():
    draw()
    starts = [(generators.read({}), draw()) for _ in range(3)]
    for state, drawn in starts:
        generators.restore(state, {}, None)
        assert draw() == drawn
