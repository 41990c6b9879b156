"""From columns and options to batches: the plan, its executor, epochs, saved state and ranks."""
