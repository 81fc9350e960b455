"""Embeddings and reranking: a prompt's hidden states, pooled into one vector."""
