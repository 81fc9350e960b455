import shutil
from pathlib import Path

import pytest

from corelm import LLM
from corelm.model.run.compile_cache import remove_cut_libraries
from corelm.ops.runtime.kernels import load_kernels


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A whole library, where Inductor would keep one."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "ab").mkdir()
    return Path(shutil.copy(load_kernels("portable", False).__file__, tmp_path / "ab/cab.main.so"))


@pytest.mark.parametrize("kept", [0, 10, 5000, -1])
def test_a_library_cut_short_is_removed_and_a_whole_one_kept(library, kept):
    cut = library.with_name("cut.main.so")
    cut.write_bytes(library.read_bytes()[:kept])
    remove_cut_libraries()
    assert library.exists() and not cut.exists()


def test_the_cache_is_repaired_before_anything_is_compiled(tiny, library, monkeypatch):
    def stop(*_, **__):
        raise RuntimeError(f"still there: {library.exists()}")

    library.write_bytes(library.read_bytes()[:5000])
    monkeypatch.setattr("torch.compile", stop)
    with pytest.raises(ValueError, match=f"still there: False.*delete {library.parents[1]}"):
        LLM(tiny)
