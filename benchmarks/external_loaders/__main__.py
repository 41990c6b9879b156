"""Compare datapipe with all external loaders, or with those whose modules are named."""

import sys

from benchmarks import harness
from benchmarks.external_loaders.comparison import EXTERNAL_LOADERS, compare_loaders

modules = harness.parse_names("benchmarks.external_loaders", __doc__, EXTERNAL_LOADERS)
harness.print_environment("numpy", "llvmlite")
compare_loaders(modules)
sys.exit(harness.get_exit_status(harness.results))
