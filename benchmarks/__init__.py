"""Comparative benchmarks. Run `python -m benchmarks` from the repository root.

Each suite is a module whose `run_suite()` records its results in `harness.results`.
"""
