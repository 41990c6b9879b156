"""Fields, columns, errors and validation. Nothing here imports LLVM."""

import time

IMPORT_TIME_NS = time.time_ns()  # The kernel cache detects source that is modified after this.
