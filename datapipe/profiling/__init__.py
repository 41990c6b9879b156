"""The stopwatch, which times epochs, and its reports and exports."""
