"""Which tokens each step computes, and in which blocks of the KV cache."""
