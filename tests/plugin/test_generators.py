import random

import numpy as np

from closecall._plugin import random_state


def draw():
    return random.random(), np.random.random()


def test_a_state_is_read_anew_after_each_draw_and_gives_the_same_draws():
    draw()
    starts = [(random_state.read({}), draw()) for _ in range(3)]
    for state, drawn in starts:
        random_state.restore(state, {}, None)
        assert draw() == drawn
