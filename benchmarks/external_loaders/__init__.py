"""A plain and an augmented epoch, against external data loaders.

Each loader, including datapipe, runs in a separate process and times its own epochs.
`make external-loaders` installs the loaders in virtual environments, and `make bench` lists those
in EXTERNAL_LOADER_ENVIRONMENTS, which has the format of PATH.
"""


def run_suite() -> None:
    # Worker processes also import this package, and may have no dependency of datapipe but NumPy.
    from benchmarks.external_loaders.comparison import compare_loaders

    compare_loaders()
