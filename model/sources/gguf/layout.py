"""Finds transformers' tensors among llama.cpp's, which are renamed, stacked and reordered."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.sources.gguf.architectures import Architecture
from corelm.model.sources.gguf.header import Stored, damaged
from corelm.model.sources.gguf.names import HALVES, LAYER_NAMES, OUTER_NAMES
from corelm.model.sources.gguf.settings import Config

NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?((?:shortconv\.)?\w+)(\.weight|\.bias|\.scale|)")
EXPERTS = re.compile(r"ffn_(gate|up|down|gate_up)_exps")


class Layout:
    def __init__(self, architecture: Architecture, config: Config) -> None:
        self.architecture, self.config = architecture, config
        self.names = LAYER_NAMES | dict(architecture.names)
        self.outer_names = OUTER_NAMES | dict(architecture.outer_names)
        self.key_heads = config.get("linear_num_key_heads", 0)
        self.value_heads = config.get("linear_num_value_heads", 0)
        self.values = self.value_heads * config.get("linear_value_head_dim", 0)

    def locate(self, tensors: dict[str, Stored], blocks: int) -> dict[str, Stored]:
        """By transformers' names. Any `blocks` past the last layer predict further tokens."""
        found = {}
        skipped = tuple(f"blk.{n}." for n in range(self.config["num_hidden_layers"], blocks))
        for name, stored in tensors.items():
            match = NAME.fullmatch(name)
            layer, stem, suffix = match.groups() if match else (None, "", "")
            if layer is None and stem in self.outer_names:
                found[self.outer_names[stem] + suffix] = stored
            elif layer is not None and int(layer) < self.config["num_hidden_layers"]:
                for own, part in self._in_layer(int(layer), name, stem, suffix, stored):
                    found[f"model.layers.{layer}.{own}"] = part
            elif not name.startswith(skipped):
                raise _unknown(name, stored)
        return found

    def row_order(self, name: str, rows: int) -> Tensor | None:
        """For each of transformers' rows, the file's."""
        stem = name.removesuffix(".weight").removesuffix(".bias")
        if self.architecture.pairs_rows and stem.endswith((".q_proj", ".k_proj")):
            return torch.arange(rows).view(-1, self.config["head_dim"] // 2, 2).mT.flatten()
        if stem.endswith((".in_proj_qkv", ".in_proj_z", ".conv1d")):
            return self._value_order(rows, self.values)
        if stem.endswith((".in_proj_a", ".in_proj_b", ".A_log", ".dt_bias")):
            return self._value_order(rows, self.value_heads)
        return None

    def column_order(self, name: str) -> Tensor | None:
        is_mixed = name.endswith(".linear_attn.out_proj.weight")
        return self._value_order(self.values, self.values) if is_mixed else None

    def restore(self, name: str, tensor: Tensor) -> Tensor:
        """Undoes the converter's arithmetic."""
        is_gated = name.endswith(".linear_attn.norm.weight")
        if self.architecture.adds_one and name.endswith("norm.weight") and not is_gated:
            return tensor.float() - 1
        return tensor.float().neg().log() if name.endswith(".A_log") else tensor

    def _value_order(self, rows: int, values: int) -> Tensor | None:
        """The last `values` rows are those of value heads. transformers keeps those of a key head
        together. The file has the first of each key head, then the second of each."""
        if self.key_heads == self.value_heads:
            return None
        order = torch.arange(rows)
        tiled = order[-values:].view(self.value_heads // self.key_heads, self.key_heads, -1)
        return torch.cat([order[:-values], tiled.transpose(0, 1).flatten()])

    def _in_layer(
        self, layer: int, name: str, stem: str, suffix: str, stored: Stored
    ) -> Iterator[tuple[str, Stored]]:
        # In a hybrid, attn_qkv is a recurrent layer's own matrix, but joins three in the others.
        attends = self.values and self.config["layer_types"][layer] != "linear_attention"
        if suffix and stem + suffix in self.names:
            yield self.names[stem + suffix], stored
        elif stem in self.names and not (attends and stem == "attn_qkv"):
            yield self.names[stem] + suffix, stored
        elif (experts := EXPERTS.fullmatch(stem)) and suffix == ".weight":
            yield from self._experts(name, experts[1].split("_"), stored)
        elif widths := self._fused_widths(layer, stem, stored.shape[0]):
            if sum(widths.values()) != stored.shape[0] or min(widths.values()) < 1:
                raise damaged(stored.path, f"{name} has the shape {list(stored.shape)}")
            first = 0
            for part, width in widths.items():
                yield self.names[part] + suffix, stored.part(first, width)
                first += width
        else:
            raise _unknown(name, stored)

    def _experts(self, name: str, parts: list[str], stored: Stored) -> Iterator[tuple[str, Stored]]:
        stated = self.config.get("num_experts", self.config.get("num_local_experts"))
        if len(stored.shape) != 3 or stored.shape[0] != stated:
            raise damaged(stored.path, f"{name} has the shape {list(stored.shape)}")
        count, rows, inputs = stored.shape
        flat, width = stored._replace(shape=(count * rows, inputs)), rows // len(parts)
        for index in range(count):
            for place, part in enumerate(parts):
                own = flat.part(index * rows + place * width, width)
                yield f"{self.architecture.experts}.{index}.{part}_proj.weight", own

    def _fused_widths(self, layer: int, stem: str, rows: int) -> dict[str, int]:
        """The converter may join the projections of one input."""
        if stem == "attn_qkv":
            own = self.config.get("per_layer_config", {}).get(str(layer), self.config)
            keys = own["num_key_value_heads"] * own["head_dim"]
            return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
        if stem == "attn_qkv_gate" and self.values:
            return {"attn_qkv": rows - self.values, "attn_gate": self.values}
        if stem == "ssm_beta_alpha" and self.values:
            return {"ssm_beta": self.value_heads, "ssm_alpha": self.value_heads}
        return {}


def halves(name: str) -> list[str]:
    """The names of its gate and up halves, if the file holds them apart."""
    cut = (end for end in HALVES if name.endswith(end))
    return [name.removesuffix(end) + half for end in cut for half in HALVES[end]]


def _unknown(name: str, stored: Stored) -> StartError:
    return StartError(f"{stored.path} has the tensor {name[:64]!r}, which is not implemented")
