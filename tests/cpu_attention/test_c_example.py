import re
import shutil

import pytest

from sofa_kernels import native
from tests.native_builds import CSRC, run


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_manuals_c_program_prints_the_check_value(tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (CSRC.parent / "docs" / "cpu-attention.md").read_text("utf-8"), re.S)
    (tmp_path / "example.c").write_text(source, "utf-8")
    library = native.library_path()
    flags = ("-std=c99", "-pedantic", "-Wall", "-Werror", f"-I{CSRC / 'include'}", f"-Wl,-rpath,{library.parent}")
    run("cc", *flags, tmp_path / "example.c", library, "-o", tmp_path / "example")
    assert run(tmp_path / "example") == f"{11 / 6:.4f}\n"
