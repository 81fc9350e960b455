"""The model to suggest in place of one that is not implemented."""

DEFAULT = "Qwen/Qwen3-4B"
# By a part of the model_type, in order: a model of the same makers, or for the same job.
NEAREST = {
    "bert": "sentence-transformers/all-MiniLM-L6-v2",
    "gemma": "google/gemma-4-E2B-it",
    "granite": "ibm-granite/granite-4.0-micro",
    "lfm": "LiquidAI/LFM2-1.2B",
    "olmo": "allenai/Olmo-3-7B-Instruct",
    "tral": "mistralai/Ministral-3-3B-Instruct-2512",
    "phi": "microsoft/Phi-4-mini-instruct",
    "llama": "meta-llama/Llama-3.2-3B-Instruct",
    "smol": "HuggingFaceTB/SmolLM3-3B",
    "gpt": "openai/gpt-oss-20b",
    "moe": "Qwen/Qwen3.5-35B-A3B",
    "qwen": "Qwen/Qwen3.5-4B",
}


def nearest_advice(model_type: str) -> str:
    nearest = next((name for part, name in NEAREST.items() if part in model_type.lower()), DEFAULT)
    return f"Use the nearest that works, {nearest}"
