"""The Hopper pipeline for weights that must be decoded. Start at `kernel.py`."""
