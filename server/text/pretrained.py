"""Has transformers make a tokenizer of a folder's files. A warm start does not import this."""

from pathlib import Path
from typing import Any

from tokenizers import decoders
from transformers import AutoConfig, AutoTokenizer

from corelm.configs.errors import StartError, first_line
from corelm.model.sources.files import read_json
from corelm.server.text.tokenizer_spec import TokenizerSpec

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")


def read_spec(folder: Path) -> TokenizerSpec:
    # Without its files, transformers would make up an empty vocabulary.
    if folder.is_dir() and not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise StartError(f"{folder} has no tokenizer.json: copy it from the base model")
    try:
        pretrained = load_pretrained(folder)
        templates = pretrained.chat_template or {}
        return TokenizerSpec(
            backend=pretrained.backend_tokenizer.to_str(),
            splits_special_tokens=pretrained.split_special_tokens,
            has_mended_split=getattr(pretrained.backend_tokenizer, "fix_mistral_regex", False),
            class_name=type(pretrained).__name__,
            templates=templates if isinstance(templates, dict) else {"default": templates},
            named_tokens=pretrained.special_tokens_map,
            special_tokens=pretrained.all_special_tokens,
            eos_token_id=pretrained.eos_token_id,
            gives_token_types="token_type_ids" in pretrained.model_input_names,
        )
    except StartError:
        raise
    except Exception as error:  # transformers raises many types
        if folder.is_file():
            raise StartError(
                f"the tokenizer in {folder} is damaged ({first_line(error)}): fetch it again, "
                "or give --tokenizer"
            ) from error
        raise StartError(
            f"cannot load tokenizer.json, tokenizer_config.json and the tokenizer's other files in "
            f"{folder}: {first_line(error)}"
        ) from error


def load_pretrained(folder: Path) -> Any:
    """transformers' tokenizer for the folder, with the mended split if it warns of Mistral's."""
    if folder.is_file():
        from corelm.server.text.gguf_tokenizer import load_gguf_tokenizer

        return load_gguf_tokenizer(folder)
    options = {"config": _class_config(folder), "trust_remote_code": False}
    pretrained: Any = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True, **options)
    backend = pretrained.backend_tokenizer
    # transformers goes by the model's type, but the split suits only Mistral's Tekken vocabulary.
    has_marks = backend.token_to_id("[INST]") is not None
    is_tekken = has_marks and isinstance(backend.decoder, decoders.ByteLevel)
    if getattr(backend, "fix_mistral_regex", False) and not is_tekken:
        pretrained = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=False, **options)
    # transformers 4 saved the template of a model with several parts only for its processor.
    if not pretrained.chat_template and (path := folder / "chat_template.json").exists():
        pretrained.chat_template = read_json(path).get("chat_template")
    return pretrained


def _class_config(folder: Path) -> Any:
    """The keys of the whole model's config that choose the tokenizer's class. The others may be
    valid only with --hf-overrides."""
    raw = read_json(path) if (path := folder / "config.json").exists() else {}
    keys = {key: raw[key] for key in ("model_type", "model_name", "tokenizer_class") if key in raw}
    return AutoConfig.for_model(**keys) if "model_type" in keys else None
