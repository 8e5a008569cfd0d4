"""What every operator stands on: device facts, plans, launching and errors."""
