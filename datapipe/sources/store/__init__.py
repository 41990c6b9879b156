"""The packed format, and the cache of decoded sources."""
