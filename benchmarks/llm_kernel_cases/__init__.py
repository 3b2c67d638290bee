"""Kernels from serving and training libraries, under the contract of kernel_cases.

Run them with `python benchmarks/judge.py --cases benchmarks/llm_kernel_cases`.
"""
