"""Tells one model from another without reading all of it, wherever its files have been copied."""

import hashlib
import json

from corelm.configs.engine import EngineConfig
from corelm.model.sources import find_source

SAMPLES, SAMPLE_BYTES = 1024, 256  # from each file of weights; training changes nearly every byte


def model_fingerprint(settings: EngineConfig) -> str:
    source = find_source(settings)
    source.open(())
    digest = hashlib.blake2b(digest_size=8)
    digest.update(
        json.dumps([settings.quantization, settings.hf_overrides], sort_keys=True).encode()
    )
    for path in source.weight_paths():
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for sample in range(SAMPLES):
                file.seek(size * sample // SAMPLES)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
