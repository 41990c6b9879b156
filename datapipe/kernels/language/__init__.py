"""A typed layer over `llvmlite.ir`, so that kernel bodies read like arithmetic.

All `IRBuilder` calls are in this package. Code is emitted into the function opened by
the innermost `with module.function(...)` block.
"""
