"""The command-line options that pick OpInfo samples."""

import argparse
import sys

from .op_samples import all_ops


def names(text):
    return text.split(",")


def shard(text):
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise argparse.ArgumentTypeError("I/N needs 0 <= I < N")
    return slice(index, None, count)


def add_options(parser):
    add = parser.add_argument
    add("--samples", type=count, default=3, metavar="N", help="per op and dtype (3); 0 for all")
    add("--ops", type=names, metavar="A,B", help="a name covers its variants")
    add("--shard", type=shard, default=slice(None), metavar="I/N", help="I counts from 0")
    add("--seed", type=int, default=0, metavar="N")
    add("--verbose", action="store_true", help="name each op as it starts")


def count(text):
    if int(text) < 0:
        raise argparse.ArgumentTypeError("it cannot be negative")
    return int(text)


def choose_ops(wanted, part):
    ops = all_ops()
    if wanted:
        ops = [op for op in ops if op.name in wanted or op.full_name in wanted]
        if unknown := set(wanted) - {name for op in ops for name in (op.name, op.full_name)}:
            sys.exit(f"unknown op: {', '.join(sorted(unknown))}")
    return ops[part]
