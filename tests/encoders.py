"""Small random encoders, laid out as sentence-transformers saves them, and the right answers."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.checkpoints import VOCAB_SIZE, byte_tokenizer, randomized

TEXTS = ["A short one.", "Ünïcode, and <pad> more of it. " * 6, "x"]
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 54, "intermediate_size": 70}
SIZES |= {"num_hidden_layers": 3, "num_attention_heads": 3, "max_position_embeddings": 600}
OWN_SIZES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "pad_token_id": 258},
    "xlm-roberta": {"type_vocab_size": 1, "pad_token_id": 258, "hidden_act": "gelu_new"},
    "mpnet": {},
    "modernbert": {"local_attention": 30, "global_attn_every_n_layers": 2, "pad_token_id": 258},
    "gemma3_text": {
        "use_bidirectional_attention": True,
        "num_key_value_heads": 1,
        "head_dim": 20,
        "sliding_window": 50,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}


def write_encoder(folder, model_type="bert", kind=AutoModel, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | OWN_SIZES[model_type] | options)
    model = randomized(kind.from_config(config))
    for name, weight in model.named_parameters():
        weight.data += name.endswith("LayerNorm.weight")
    model.to(dtype).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    ends = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "</s>")]
    templates = "<s> $A </s>", "<s> $A </s> $B:1 </s>:1"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(*templates, ends)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": names}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_cross_encoder(folder, model_type="bert", **options):
    options = {"num_labels": 1} | options
    return write_encoder(folder, model_type, AutoModelForSequenceClassification, **options)


def add_modules(folder, *modules):
    """Each is its kind, its config and any tensors."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, *tensors) in enumerate(modules, 1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (own := folder / listed[-1]["path"]).mkdir(exist_ok=True)
        (own / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(*tensors, own / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


@torch.inference_mode()
def hidden_states(folder, texts, dtype=torch.float32):
    model, tokenizer = (
        AutoModel.from_pretrained(folder, dtype=dtype),
        AutoTokenizer.from_pretrained(folder),
    )
    return [model(torch.tensor([tokenizer.encode(t)])).last_hidden_state[0].float() for t in texts]


@torch.inference_mode()
def logits(folder, query, documents, **options):
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = (tokenizer([query], [text], return_tensors="pt", **options) for text in documents)
    return torch.cat([model(**pair).logits[0] for pair in pairs])


def vectors(llm, texts, **options):
    return torch.tensor([result.outputs.embedding for result in llm.embed(texts, **options)])


def scores(llm, query, documents, **options):
    return torch.tensor([result.outputs.score for result in llm.score(query, documents, **options)])
