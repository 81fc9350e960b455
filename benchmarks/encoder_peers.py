"""An encoder on ONNX Runtime and on OpenVINO, each unquantized and in int8.

Texts are sorted by length and padded in batches, as sentence-transformers does it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnxruntime
import openvino
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoModel, AutoModelForSequenceClassification

Batch = dict[str, Any]
Run = Callable[[list[Batch]], list[Any]]


class Pooled(torch.nn.Module):
    """The mean of the hidden states, or a cross-encoder's logit."""

    def __init__(self, name: str, reranks: bool, attention: str | None) -> None:
        super().__init__()
        kind = AutoModelForSequenceClassification if reranks else AutoModel
        self.model, self.reranks = (
            kind.from_pretrained(name, attn_implementation=attention),
            reranks,
        )

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        result, mask = self.model(input_ids, attention_mask, **types)[0], attention_mask[..., None]
        return result[:, 0] if self.reranks else (result * mask).sum(1) / mask.sum(1)


def export(name: str, reranks: bool, calibration: list[Batch], folder: Path) -> None:
    names = [
        key for key in ("input_ids", "attention_mask", "token_type_ids") if key in calibration[0]
    ]
    example = {key: torch.tensor(calibration[0][key]) for key in names}
    model = openvino.convert_model(Pooled(name, reranks, None).eval(), example_input=example)
    openvino.save_model(model, folder / "plain.xml", compress_to_fp16=False)
    int8 = nncf.quantize(model, nncf.Dataset(calibration), model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(int8, folder / "int8.xml", compress_to_fp16=False)
    torch.onnx.export(
        Pooled(name, reranks, "eager").eval(),
        tuple(example.values()),
        folder / "exported.onnx",
        input_names=names,
        dynamic_axes={key: {0: "texts", 1: "tokens"} for key in names},
        dynamo=False,
    )
    optimize_model(str(folder / "exported.onnx")).save_model_to_file(str(folder / "plain.onnx"))
    options = {"per_channel": True, "extra_options": {"DefaultTensorType": 1}}
    quantize_dynamic(folder / "plain.onnx", folder / "int8.onnx", **options)


def runtimes(folder: Path, precision: str) -> Iterator[tuple[str, Run]]:
    session = onnxruntime.InferenceSession(folder / f"{precision}.onnx")
    yield "ONNX Runtime", lambda batches: [session.run(None, batch)[0] for batch in batches]
    for hint in ("LATENCY", "THROUGHPUT"):  # on a CPU that has bfloat16, both use it
        model = openvino.compile_model(
            folder / f"{precision}.xml", "CPU", {"PERFORMANCE_HINT": hint}
        )
        yield f"OpenVINO, {hint.lower()}", partial(_run_queue, openvino.AsyncInferQueue(model))


def _run_queue(queue: Any, batches: list[Batch]) -> list[Any]:
    results: dict[int, Any] = {}
    queue.set_callback(lambda done, i: results.update({i: done.get_output_tensor().data.copy()}))
    for index, batch in enumerate(batches):
        queue.start_async(batch, index)
    queue.wait_all()
    return [results[index] for index in range(len(batches))]


def in_batches(tokenizer: Any, run: Run, size: int, inputs: list[Any]) -> Any:
    encoded = tokenizer(inputs, truncation=True)
    order = np.argsort([-len(ids) for ids in encoded["input_ids"]])
    groups = np.split(order, range(size, len(order), size))
    batches = [
        {
            key: _padded([rows[i] for i in group], tokenizer.pad_token_id * (key == "input_ids"))
            for key, rows in encoded.items()
        }
        for group in groups
    ]
    return np.concatenate(run(batches))[np.argsort(order)]


def _padded(rows: list[list[int]], filler: int) -> Any:
    return np.array([row + [filler] * (len(rows[0]) - len(row)) for row in rows])
