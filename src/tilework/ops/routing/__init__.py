"""Top-k routing: from a router's logits to each token's experts and their weights."""
