"""Sizes each step to the machine's speed, so that decoding goes on during a long prefill."""

import math
from dataclasses import dataclass

STEP_SECONDS = 0.5  # the target duration of a step while any sequence is decoding
PREFILL_STEP_SECONDS = 8  # and of any other step, which delays only aborts and new requests
LEAST_CHUNK = 8  # a prefill advances by this many tokens, however full the step is


@dataclass
class TokenBudget:
    """What one step may compute. A token at position p is 1 + p / `depth_scale` units of work."""

    tokens: int
    work: float = math.inf
    depth_scale: float = math.inf
    work_done: float = 0
    has_cut: bool = False

    @property
    def spent(self) -> bool:
        return self.has_cut or self.tokens == 0

    def leave_room_for_prefill(self) -> None:
        """Prefill always gets at least half as much work as the step's decoding took."""
        self.work = max(self.work, 1.5 * self.work_done)

    def take(self, position: int, wanted: int) -> int:
        """How many of the `wanted` tokens from `position` to compute now: at least one."""
        count = min(wanted, self.tokens)
        cost = 1 + (position + count / 2) / self.depth_scale
        if wanted > 1:
            count = int(min(count, max(LEAST_CHUNK, (self.work - self.work_done) / cost)))
            self.has_cut = count < wanted or self.work_done + count * cost >= self.work
        self.tokens -= count
        self.work_done += count * (1 + (position + count / 2) / self.depth_scale)
        return count


class TokenBudgetTuner:
    """Learns how much work this machine does in a second."""

    def __init__(self, max_tokens: int, depth_scale: float) -> None:
        self.max_tokens = max_tokens
        self.depth_scale = depth_scale
        self.work_per_second = 4.0 * LEAST_CHUNK

    def budget(self, is_decoding: bool) -> TokenBudget:
        work = self.work_per_second * (STEP_SECONDS if is_decoding else PREFILL_STEP_SECONDS)
        return TokenBudget(self.max_tokens, work, self.depth_scale)

    def record(self, budget: TokenBudget, seconds: float) -> None:
        # A short step may be limited by memory bandwidth, so its speed is only a lower bound.
        speed = budget.work_done / seconds
        if speed > self.work_per_second or seconds > STEP_SECONDS:
            self.work_per_second = speed
