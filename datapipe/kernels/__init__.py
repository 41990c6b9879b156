"""Device-independent kernel definitions."""
