"""The one GEMM family. Dense, grouped, gathered, gated and scaled products are all compositions of it."""
