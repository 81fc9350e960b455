"""llama.cpp's files. docs/gguf.md says what is read, and what is refused."""
