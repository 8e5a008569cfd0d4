"""The Mixture-of-Experts layer, composed from the operators."""
