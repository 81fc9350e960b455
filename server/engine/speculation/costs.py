"""Measures what a step and each of its rows cost, and so what a guess is worth."""

from collections.abc import Sequence

LEAST_PREFILL = 16  # tokens; a shorter step may be bound by memory
ASSUMED_ROWS = 4  # one row's arithmetic is assumed to take at most 1/4 of a step
LONGEST_STEP = 10  # in plain steps, drafting included; longer means that the process was paused


def moving_average(average: float, value: float, decay: float) -> float:
    return decay * average + (1 - decay) * value


def timed_average(average: float, seconds: float, decay: float) -> float:
    """An average of 0 means no samples yet. Outliers are capped at twice the average."""
    return moving_average(average, min(seconds, 2 * average), decay) if average else seconds


class Arithmetic:
    """The compute time of one row. Prefill measures it, and other steps give an upper bound."""

    def __init__(self) -> None:
        self.seconds = 0.0  # until a prefill has been timed

    def record(self, seconds: float, rows: int, is_prefill: bool) -> None:
        if is_prefill and rows >= LEAST_PREFILL:
            self.seconds = timed_average(self.seconds, seconds / rows, 0.5)
        self.seconds = min(self.seconds, seconds / rows)


class Correction:
    """Real over estimated cost, by least squares on the changes from each step to the next, which
    a drift in the machine's speed hardly affects. Without changes, it slowly returns to 1."""

    PRIOR_WEIGHT, DECAY = 0.02, 0.98

    def __init__(self) -> None:
        self.factor = 1.0
        self._products = self._squares = 0.0
        self._last: tuple[float, float] | None = None

    def record(self, estimated: float, real: float, unit: float) -> None:
        """The seconds of a step's guesses as estimated, of that whole step, and of a plain one."""
        last_estimated, last_real = self._last or (estimated, real)
        self._last = estimated, real
        expected = (estimated - last_estimated) / unit
        # Outliers are clipped.
        surprise = (real - last_real) / unit - self.factor * expected
        change = self.factor * expected + min(0.5, max(-0.5, surprise))
        self._products = self.DECAY * self._products + expected * change
        self._squares = self.DECAY * self._squares + expected**2
        ratio = (self._products + self.PRIOR_WEIGHT) / (self._squares + self.PRIOR_WEIGHT)
        self.factor = max(0.25, ratio)


class Costs:
    """Moving averages over the steps that only decode, for one number of sequences."""

    def __init__(self, sequences: int, arithmetic: Arithmetic) -> None:
        self.sequences, self._arithmetic, self._correction = sequences, arithmetic, Correction()
        self.plain_seconds = 0.0  # of a step without drafts; 0 until a step has been timed
        self._whole_seconds, self._tokens = 0.0, float(sequences)  # of a step with its drafting

    def record(self, seconds: float, drafting: float, lengths: Sequence[int], tokens: int) -> None:
        """A step checked drafts of these lengths, and produced `tokens` tokens."""
        estimated = sum(self._estimate(i + 1) for length in lengths for i in range(length))
        self._correction.record(estimated, seconds, self.plain_seconds or seconds)
        least = seconds * self.sequences / (self.sequences + sum(lengths))
        plain = max(least, seconds - self._correction.factor * estimated)
        self.plain_seconds = timed_average(self.plain_seconds, plain, 0.8)
        whole = min(seconds + drafting, LONGEST_STEP * self.plain_seconds)
        self._whole_seconds = moving_average(self._whole_seconds or whole, whole, 0.9)
        self._tokens = moving_average(self._tokens, max(tokens, self.sequences), 0.9)

    def gain(self, chance: float, depth: int) -> float:
        """The seconds saved, on average, by checking a draft's `depth`th guess with this chance.

        A first guess saves a token of a plain step. A later one competes with the next draft."""
        token_seconds = self.plain_seconds / self.sequences
        if depth > 1:
            token_seconds = min(token_seconds, self._whole_seconds / self._tokens)
        return chance * token_seconds - self._correction.factor * self._estimate(depth)

    def _estimate(self, depth: int) -> float:
        """The seconds that checking that guess adds. Up to half of its compute overlaps with
        reading the weights, until the earlier rows make the step compute-bound."""
        step = self.plain_seconds
        most = step / max(ASSUMED_ROWS, self.sequences)
        whole = min(self._arithmetic.seconds or most, most)
        busy_share = depth * self.sequences * whole / step if step else 1
        return whole * min(1, max(0.5, 1.5 * busy_share))
