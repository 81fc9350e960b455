"""Which file a name stands for, in a folder or on the hub."""

import shutil

import pytest
from huggingface_hub import constants

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.model.sources import find_source
from corelm.model.sources.files import ModelFiles
from corelm.model.sources.gguf.location import find_parts, split_tag
from tests.checkpoints import eager, random_tokens
from tests.ggufs import write_gguf
from tests.model.load.test_hub import hub, local_hub  # noqa: F401  (fixtures)
from tests.oracle import our_logprobs

SPLIT = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
FILES = [
    "m.Q4_K_M.gguf",
    "m-Q4_K.gguf",
    "m-IQ4_XS.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-bf16.gguf",
    *SPLIT,
]
FILES += ["m-f16.gguf", "mmproj-F16.gguf", "m-Q4_K_M.imatrix.gguf", "config.json"]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def found(name, *options):
    return [path.read_text() for path in find_parts(ModelFiles(name, *options))]


def test_a_tag_names_one_model(tmp_path):
    fill(tmp_path, FILES)
    for tag, expected in {
        "": ["m.Q4_K_M.gguf"],
        ":q4_k": ["m-Q4_K.gguf"],
        ":Q4_K_XL": ["m-UD-Q4_K_XL.gguf"],
        ":F16": ["m-f16.gguf"],
        ":m-bf16.gguf": ["m-bf16.gguf"],
        ":Q8_0": SPLIT,
        f"/{SPLIT[1]}": SPLIT,
    }.items():
        assert found(f"{tmp_path}{tag}") == expected
    with pytest.raises(StartError, match=r"no file for Q4_XS.*BF16, F16, IQ4_XS, Q4_K, Q4_K_M"):
        found(f"{tmp_path}:Q4_XS")
    fill(tmp_path, ["other-Q4_K_M.gguf"])
    with pytest.raises(StartError, match=r"several files.*other-Q4_K_M"):
        found(str(tmp_path))


def test_a_folder_takes_a_tag_however_it_is_spelled(tmp_path, monkeypatch):
    fill(tmp_path, ["models/m-Q8_0.gguf", "models/m-f16.gguf"])
    monkeypatch.chdir(tmp_path)
    for folder in ("models", "models/", "./models", f"{tmp_path}//models/", "."):
        assert found(f"{folder}:F16") == ["models/m-f16.gguf"]
    for name in ("llama3:8b", "https://example.com:80/model"):
        assert split_tag(name) == (name, "")


def test_only_the_tagged_file_is_downloaded(local_hub, tmp_path, monkeypatch):  # noqa: F811
    fill(local_hub.folder, FILES)
    cache = tmp_path / "hub"
    assert found("some/model:q8_0", None, str(cache)) == SPLIT
    assert len([*cache.glob("*/blobs/*")]) == 2
    with pytest.raises(StartError, match=r"no file for Q2_K.*Q4_K_M"):
        found("some/model:Q2_K", None, str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    local_hub.fault = 503
    assert found("some/model:Q8_0", None, str(cache)) == SPLIT


def test_a_blob_a_folder_and_a_split_file_are_one_model(tiny, tmp_path):
    whole = write_gguf(tiny, tmp_path / "sha256-0123")
    (folder := tmp_path / "split").mkdir()
    write_gguf(tiny, folder / "m.gguf", split_max_tensors=10)
    tokens = [random_tokens(20)]
    assert our_logprobs(eager(folder), tokens).equal(our_logprobs(eager(whole), tokens))
    (folder / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(StartError, match="00002-of-00003"):
        eager(folder)


def test_safetensors_come_first(tiny_copy, tmp_path):
    shutil.move(write_gguf(tiny_copy, tmp_path / "m-F32.gguf"), tiny_copy)
    kinds = [find_source(EngineConfig(model=f"{tiny_copy}{tag}")).kind for tag in ("", ":F32")]
    assert kinds == ["", "gguf"]
