"""Op families that kernel_cases lacks, under the same contract (see its common.py).

Run them with `python benchmarks/judge.py --cases benchmarks/more_kernel_cases`.
"""
