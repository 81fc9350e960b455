"""Times the engine on random prompts, which no prefix cache can help."""

import random
import time
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from corelm.configs.engine import BLOCK_SIZE
from corelm.configs.errors import StartError
from corelm.configs.machine import Machine
from corelm.configs.sampling import SamplingParams
from corelm.configs.structured_outputs import StructuredOutputsParams
from corelm.server.engine.engine import Engine
from corelm.server.engine.request import EngineRequest

SHORT_PROMPT, PREFILL_PROMPT, CLIENT_PROMPT = 32, 1024, 64
REPLY = 64
OPENINGS = ("The history of the printing press begins", "def parse_arguments(argv):\n")
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
ENDLESS_JSON = StructuredOutputsParams(
    json={"type": "array", "items": {"type": "string"}, "minItems": 1000}
)


class Bench:
    def __init__(self, engine: Engine) -> None:
        if engine.validator.max_len < 4 * REPLY:
            raise StartError(f"the benchmark needs a --max-model-len of at least {4 * REPLY}")
        if engine.scheduler.max_running < 2:
            raise StartError("the benchmark needs a --max-num-seqs of at least 2")
        self.engine = engine
        self.rng = random.Random(0)
        self.progress = tqdm(total=0, desc="Measuring", unit=" tokens", leave=False, disable=None)

    def run(self, context: int, clients: int) -> list[tuple[str, str]]:
        capacity = self.engine.scheduler.pool.size * BLOCK_SIZE - 2 * REPLY  # beside a stream
        longest = min(self.engine.validator.max_len - REPLY, capacity)
        context, prefill = min(context, longest), min(PREFILL_PROMPT, longest)
        prompts = 3 * SHORT_PROMPT + prefill + context + clients * CLIENT_PROMPT
        self.progress.reset(prompts + (4 + clients) * REPLY + 1)
        with self.progress:
            _, decode = self._seconds([self._request(SHORT_PROMPT, REPLY)])
            _, sampled = self._seconds([self._request(SHORT_PROMPT, REPLY, **SAMPLED)])
            in_json = self._request(SHORT_PROMPT, REPLY, structured_outputs=ENDLESS_JSON)
            _, structured = self._seconds([in_json])
            first_token, _ = self._seconds([self._request(prefill, 1)])
            long_read, wait, deep = self._long_prompt(context)
            batch_speed = self._batch_speed(clients)
        speeds = {
            "Decode, one stream": (REPLY - 1) / decode,
            "Decode, sampled with top_p": (REPLY - 1) / sampled,
            "Decode under a JSON schema": (REPLY - 1) / structured,
            f"Prefill of {prefill} tokens": prefill / first_token,
            f"Prefill of {context} tokens, beside a stream": context / long_read,
            f"Decode after {context} tokens": (REPLY - 1) / deep,
            f"{clients} clients, {CLIENT_PROMPT} tokens in and {REPLY} out": batch_speed,
        }
        rows = [(name, f"{speed:7.1f} tokens/s") for name, speed in speeds.items()]
        rows += self._speculation() if self.engine.speculator else []
        return [*rows, ("Longest wait of a stream during the long prefill", f"{wait:7.2f} s")]

    def sweep(self, counts: list[int], clients: int) -> Iterator[str]:
        """The lines of a Markdown table of tokens a second, with a row for each thread count."""
        team, machine = self.engine.team, Machine()
        team.release_caller()
        level = self.engine.runner.model.lm_head.kernels.level
        yield f"{torch.cpu.get_capabilities().get('cpu_name')}, with --isa {level}."
        yield f"Cores: {len(machine.cores())}. NUMA nodes: {len(machine.nodes())}.\n"
        yield "| threads | decode | sampled | prefill | batch | sampled batch |"
        yield "|---" * 6 + "|"
        self.progress.close()
        prefill = min(PREFILL_PROMPT, self.engine.validator.max_len - 1)
        doubling = {min(1 << power, team.most) for power in range(team.most.bit_length() + 1)}
        for threads in counts or sorted(doubling):
            team.resize(threads)
            streams = ([self._request(SHORT_PROMPT, REPLY, **rule)] for rule in ({}, SAMPLED))
            speeds = [(REPLY - 1) / self._seconds(stream)[1] for stream in streams]
            speeds.append(prefill / self._seconds([self._request(prefill, 1)])[0])
            speeds += [self._batch_speed(clients, **rule) for rule in ({}, SAMPLED)]
            yield f"| {threads} | {' | '.join(f'{speed:.1f}' for speed in speeds)} |"

    def _speculation(self) -> list[tuple[str, str]]:
        """On real text, as no drafter can guess random tokens."""
        engine, speculator, rows = self.engine, self.engine.speculator, []
        prompts = [*map(engine.validator.tokenizer.encode, OPENINGS)]
        params = SamplingParams(
            max_tokens=REPLY, ignore_eos=True, seed=0, temperature=0.7, top_p=0.9
        )
        for name, engine.speculator in (("without", None), ("with", speculator)):
            requests = [engine.validator.request([prompt], params) for prompt in prompts]
            seconds = sum(self._seconds([request])[1] for request in requests)
            speed = len(requests) * (REPLY - 1) / seconds
            rows.append((f"Decode of sampled text, {name} speculation", f"{speed:7.1f} tokens/s"))
        return rows

    def _batch_speed(self, clients: int, **settings: Any) -> float:
        requests = [self._request(CLIENT_PROMPT, REPLY, **settings) for _ in range(clients)]
        return clients * REPLY / sum(self._seconds(requests))

    def _request(self, length: int, new_tokens: int | None, **settings: Any) -> EngineRequest:
        prompt = self.rng.choices(range(self.engine.validator.vocab_size), k=length)
        settings.setdefault("temperature", 0)
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **settings)
        return self.engine.validator.request([prompt], params)

    def _step(self) -> list[EngineRequest]:
        """The requests that got a token."""
        events = self.engine.step()
        left = (self.progress.total or 0) - self.progress.n
        self.progress.update(min(self.engine.step_tokens, left))
        return [event.request for event in events]

    def _seconds(self, requests: list[EngineRequest]) -> tuple[float, float]:
        """Until the first token, and from then to the last."""
        for request in requests:
            self.engine.add(request)
        start = time.perf_counter()
        while not self.engine.is_idle and not self._step():
            pass
        first = time.perf_counter()
        while not self.engine.is_idle:
            self._step()
        return first - start, time.perf_counter() - first

    def _long_prompt(self, context: int) -> tuple[float, float, float]:
        """Seconds to read it, the longest that a stream waited meanwhile, seconds to reply."""
        stream, long = self._request(1, None), self._request(context, REPLY)
        self.engine.add(stream)
        self._step()
        self.engine.add(long)
        start = last = time.perf_counter()
        wait, served = 0.0, [stream]
        while long not in served:
            served, now = self._step(), time.perf_counter()
            if stream in served:
                wait, last = max(wait, now - last), now
        self.engine.abort(stream)
        return now - start, wait, sum(self._seconds([]))
