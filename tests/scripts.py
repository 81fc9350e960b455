"""Makes a model say what a test needs."""

from contextlib import contextmanager
from unittest.mock import patch

from corelm.model.run import runner


@contextmanager
def scripted(tokens):
    """New sequences say `tokens` and then repeat the last, as far as their rules allow."""
    take_results = runner._take_results

    def overrule(rows, drawn, logits):
        for place, (job, index) in enumerate(rows):
            position = job.chunk.start + len(job.chunk.token_ids) - len(job.draft) + index
            if index >= 0:  # the others score the prompt
                step = position - vars(job.sampler).setdefault("first_position", position)
                wanted, mask = tokens[min(step, len(tokens) - 1)], job.allowed[index]
                if mask is None or mask[wanted // 32] >> wanted % 32 & 1:
                    drawn[place] = wanted
        take_results(rows, drawn, logits)

    with patch.object(runner, "_take_results", overrule):
        yield
