"""The MoE layer's benchmark: router logits to output, with renormalised top-k and SwiGLU."""
