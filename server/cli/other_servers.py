"""What to write in place of the flags of llama.cpp's server."""

from collections.abc import Sequence

from corelm.configs.errors import StartError

DEFAULTS = "--override-generation-config, as in '{\"temperature\": 0.7}'"
ADVICE = {
    "-c --ctx-size --num-ctx --context-length": "write --max-model-len",
    "-m -hf -hfr --hf-repo --model-path": "write the model first, with no flag",
    "-t": "write --threads",
    "-np --parallel": "write --max-num-seqs",
    "-b -ub --batch-size --ubatch-size": "write --max-num-batched-tokens",
    "-a --alias": "write --served-model-name",
    "-ctk -ctv --cache-type-k --cache-type-v": "write --kv-cache-dtype int8",
    "-md --model-draft": """write --speculative-config '{"model": "DRAFT_MODEL"}'""",
    "--chat-template-file": "write --chat-template",
    "--chat-template-kwargs": "write --default-chat-template-kwargs",
    "--embedding --embeddings --reranking --rerank": "write --runner pooling",
    "-n --n-predict --temp --top-k --top-p --min-p --repeat-penalty": f"write {DEFAULTS}",
    "-ngl --n-gpu-layers --gpu-layers": "leave it out: all layers run on the CPU",
    "--jinja -fa --flash-attn -cb --cont-batching --metrics": "leave it out: that is always on",
}


def refuse_foreign_flags(names: Sequence[str]) -> None:
    """`names` are flags that are not ours."""
    for flags, advice in ADVICE.items():
        if found := [name for name in names if name in flags.split()]:
            raise StartError(f"{found[0]} is another server's flag: {advice}")
