"""The layer's backward pass. docs/training.md has its steps."""
