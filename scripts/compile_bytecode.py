"""Makes bytecode for the packages of the Python that runs it, on every core.

Without bytecode, every start would compile torch anew wherever Python may not write.
"""

import compileall
import gc
import os
import re
import sysconfig
from functools import partial
from multiprocessing import Pool
from pathlib import Path

# Most of the installed source, which only compiling imports, or nothing. Compiled code is cached,
# so that happens once. tests/test_install.py checks that a start imports none of it.
NOT_IMPORTED = re.compile(
    r"""
    .*/tests/
    | pygments/lexers/ | sympy/ | mpmath/ | networkx/ | setuptools/
    | torch/(_inductor|_dynamo|onnx)/
    | torch/testing/_internal/(?!common_dtype|logging_tensor|.*(__init__|fake_pg))
    | transformers/models/(?!auto/)\w+/(?!__init__|configuration_|tokenization_)
    """,
    re.VERBOSE,
)


def main() -> None:
    root = Path(sysconfig.get_path("purelib"))
    files = [f for f in root.rglob("*.py") if not NOT_IMPORTED.match(str(f.relative_to(root)))]
    # Like pip, it says nothing of files that are written for another version of Python.
    with Pool(len(os.sched_getaffinity(0)), initializer=gc.disable) as pool:
        pool.map(partial(compileall.compile_file, quiet=2), files, chunksize=50)


if __name__ == "__main__":
    main()
