"""int8's mean KL from transformers in float32, deep in a long text, for each instruction set.

The texts are prose from the Python language reference, and code from Python's library. The last
1,024 tokens of each are scored. Run it as `python -m benchmarks.long_quality MODEL`.
"""

import argparse
import inspect
import json
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from corelm import LLM
from corelm.configs.engine import BLOCK_SIZE
from corelm.model.check.against_transformers import mean_divergence
from corelm.model.run.batch import Chunk, flatten
from tests.texts import PROSE

SCORED = 1024


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=5120, help="default: %(default)s")
    parser.add_argument("--isa", default="auto", help="levels, by comma")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prose = " ".join(" ".join(topics[name] for name in PROSE).split())
    texts = [
        tokenizer.encode(text)[: args.context] for text in (prose, inspect.getsource(argparse))
    ]
    network = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reference = [
        network(torch.tensor([ids]), logits_to_keep=SCORED).logits[0].log_softmax(dim=1)
        for ids in texts
    ]
    del network
    blocks = range(-(-args.context // BLOCK_SIZE))
    for isa in args.isa.split(","):
        settings = {"quantization": "int8", "kv_cache_dtype": "int8", "isa": isa}
        llm = LLM(args.model, enforce_eager=True, max_model_len=args.context, **settings)
        decoder, total = llm._engine.runner.model, 0.0
        for ids, expected in zip(texts, reference, strict=True):
            hidden = decoder(*flatten([Chunk(ids, 0, blocks, SCORED)]))
            total += mean_divergence(expected, decoder.lm_head(hidden, 0)[0])
        print(json.dumps({"isa": isa, "kl": round(total / len(texts), 6)}), flush=True)


if __name__ == "__main__":
    main()
