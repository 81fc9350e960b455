#!/usr/bin/env python3
"""Trains a multi-token head of Qwen3.5's form for a small chat model, on that model's own text.

train_head.py HuggingFaceTB/SmolLM2-135M-Instruct HEAD
speculation.py HuggingFaceTB/SmolLM2-135M-Instruct '{"method": "mtp", "model": "HEAD"}'

It stands in for a published head, which is trained on far more text.
"""

import argparse
import random
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoTokenizer
from transformers.models.qwen3_5 import modeling_qwen3_5 as dense
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as sparse

from corelm import LLM, SamplingParams
from corelm.model.drafters.runners import StateRunner

REQUESTS = (
    "Write a Python function that deals with {}.",
    "Write a program about {}.",
    "Explain {} in detail.",
    "Write an article about {}.",
    "I need some advice about {}.",
    "What are the most common problems with {}?",
)
LENGTH, CLIENTS = 192, 48  # of the texts that are sampled together
FREQUENT = 4096  # the loss covers only so many tokens, since the whole vocabulary would be slow
BATCH, LEARNING_RATE = 4, 2e-3


class PlainHead(nn.Module):
    """The published definition, on transformers' decoder layer. The tests hold corelm to it."""

    def __init__(self, config) -> None:
        super().__init__()
        config.layer_types, config._attn_implementation = ["full_attention"], "sdpa"
        layer = sparse.Qwen3_5MoeDecoderLayer if "moe" in config.model_type else None
        width, eps = config.hidden_size, config.rms_norm_eps
        self.pre_fc_norm_embedding = dense.Qwen3_5RMSNorm(width, eps)
        self.pre_fc_norm_hidden = dense.Qwen3_5RMSNorm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([(layer or dense.Qwen3_5DecoderLayer)(config, 0)])
        self.norm = dense.Qwen3_5RMSNorm(width, eps)
        self.rotary = dense.Qwen3_5TextRotaryEmbedding(config)

    def forward(self, embeddings, states):
        """From a state and the next token's embedding, it guesses the next state."""
        joined = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)
        x = self.fc(torch.cat(joined, dim=-1))
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        return self.norm(self.layers[0](x, angles))

    def tensors(self) -> dict[str, torch.Tensor]:
        return {f"mtp.{name}": weight.bfloat16() for name, weight in self.state_dict().items()}


class Recorder(StateRunner):
    def __init__(self, model) -> None:
        super().__init__(model, keeps_all=True)
        self.texts = defaultdict(lambda: ([], []))  # the tokens and states of each sequence

    def run(self, jobs) -> None:
        super().run(jobs)
        for job, states in zip(jobs, self.states, strict=True):
            self.texts[job.sampler][0].extend(job.chunk.token_ids)
            self.texts[job.sampler][1].append(states.copy())


def sample(name: str, seconds: float):
    """Tokens [texts, LENGTH], their final states, and the model's two tables."""
    llm = LLM(
        name,
        enforce_eager=True,
        quantization="int8",
        prompt_lookup=False,
        enable_prefix_caching=False,
        max_model_len=LENGTH + 1,
        threads=1,
    )
    tokenizer, model = AutoTokenizer.from_pretrained(name), llm._engine.runner.model
    recorder = llm._engine.runner = Recorder(model)
    words = [w.strip() for w in tokenizer.batch_decode([[i] for i in range(1000, 12000)])]
    words, rng = [w for w in words if w.isalpha() and len(w) > 6], random.Random(0)
    params = SamplingParams(max_tokens=LENGTH, temperature=0.6, top_k=20, ignore_eos=True)
    end = time.process_time() + seconds
    while time.process_time() < end:
        requests = (rng.choice(REQUESTS).format(rng.choice(words)) for _ in range(CLIENTS))
        chats = [[{"role": "user", "content": request}] for request in requests]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        llm.generate(prompts, params)
    tokens = torch.tensor([ids for ids, _ in recorder.texts.values()])
    states = torch.tensor(np.array([np.concatenate(rows) for _, rows in recorder.texts.values()]))
    ids = torch.arange(model.lm_head.vocab_size, dtype=torch.int32)
    return tokens, states, model.embed_tokens(ids), model.lm_head.weight.rows(ids)


def train(head: PlainHead, tokens, states, embeddings, table, seconds: float) -> int:
    """Towards the model's next distribution, and its next state, which later guesses start from."""
    frequent = table[tokens.flatten().bincount(minlength=len(table)).topk(FREQUENT).indices]
    frequent, spread = frequent.bfloat16(), states.std(dim=(0, 1))
    head.norm.weight.data = spread - 1
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), fused=True)
    started, steps = time.process_time(), 0
    while (done := (time.process_time() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(done / 0.05, 1 - done)
        some = torch.randint(len(tokens), (BATCH,))
        before, after = states[some, :-1], states[some, 1:]
        noise = 0.3 * spread * torch.randn_like(before)  # so little text would be learnt by heart
        with torch.autocast("cpu", torch.bfloat16):
            guessed = head(embeddings[tokens[some, 1:]], before + noise)
            logits, wanted = ((x @ frequent.T).flatten(0, 1) for x in (guessed, after))
        loss = nn.functional.cross_entropy(logits.float(), wanted.float().softmax(dim=1))
        (loss + 2 * ((guessed - after) / spread).square().mean()).backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return steps


@torch.no_grad()
def agreement(head: PlainHead, tokens, states, embeddings, table) -> float:
    """How often its best token is the model's, in the second half of each text."""
    guessed = head(embeddings[tokens[:, 1:]], states[:, :-1])
    own, theirs = ((x[:, -LENGTH // 2 :] @ table.T).argmax(dim=2) for x in (guessed, states))
    return float((own == theirs).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=260, help="of CPU time, in all")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokens, states, *tables = sample(args.model, 0.4 * args.seconds)
    served = AutoConfig.from_pretrained(args.model)
    keys = "vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"
    keys += "num_attention_heads", "num_key_value_heads", "head_dim"
    sizes = {key: getattr(served, key) for key in keys}
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=1, **sizes)
    head, held_out = PlainHead(config), 8
    steps = train(head, tokens[held_out:], states[held_out:], *tables, 0.6 * args.seconds)
    share = agreement(head, tokens[:held_out], states[:held_out], *tables)
    print(f"{steps} steps on {tokens[held_out:].numel()} tokens. Held out, it agrees {share:.0%}.")
    config.save_pretrained(args.folder)
    save_file(head.tensors(), args.folder / "model.safetensors")


if __name__ == "__main__":
    main()
