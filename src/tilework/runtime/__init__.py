"""Device facts, plans, launching and errors."""
