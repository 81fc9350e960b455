"""OpenAI's embeddings, and vLLM's routes that rerank and score."""
