"""Further kernels from many fields, under the contract of kernel_cases.

Run them with `python benchmarks/judge.py --cases benchmarks/further_kernel_cases`.
"""
