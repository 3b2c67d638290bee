"""Print what a plain test says, to set beside closecall's verdict."""

import torch


def show_assert_close(actual, expected, **tolerances):
    try:
        torch.testing.assert_close(actual, expected, **tolerances)
    except AssertionError as failure:
        print("assert_close:", *filter(None, str(failure).splitlines()), sep="\n  ")
    else:
        print("assert_close passes")
