"""Bad input gets an error that names the argument and the value."""

import math
import os
import subprocess
import sys

import pytest
import torch

import sofa_kernels as sk
from sofa_kernels.attention.gpu import tiles

X = torch.ones(2, 4, 6, 16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sigma": 1.5}, ValueError, r"sigma.*1\.5"),
        ({"sigma": math.nan}, ValueError, "sigma.*nan"),
        ({"sigma": "half"}, TypeError, "sigma.*half"),
        ({"sigma": torch.tensor([0.5, -2])}, ValueError, r"sigma\[1\].*-2"),
        ({"sigma": torch.tensor([0.5, 2]), "blend": "outputs"}, ValueError, r"sigma\[1\].*2"),
        ({"sigma": torch.ones(3)}, ValueError, r"sigma.*\[3\]"),
        ({"spans": [[(0, 2)]]}, TypeError, "spans.*list"),
        ({"spans": sk.ImageSpans.from_lists([[]], 7)}, ValueError, "spans has length 7"),
        ({"spans": sk.ImageSpans.from_lists([[]] * 3, 6)}, ValueError, "spans has 3 rows"),
        ({"q": X[0]}, ValueError, r"q must.*\[4, 6, 16\]"),
        ({"q": X.long()}, TypeError, "q must.*int64"),
        ({"k": X.half()}, TypeError, "k is torch.float16"),
        ({"k": None}, TypeError, "k must.*NoneType"),
        ({"v": X[:, :, :5]}, ValueError, r"v must.*\[2, 4, 5, 16\]"),
        ({"v": X.to("meta")}, ValueError, "v is on meta"),
        ({"q": X[..., :8]}, ValueError, r"head dim.*\[2, 4, 6, 8\]"),
        ({"q": X[:, :3]}, ValueError, "3 heads"),
        ({"q": X[:, :, :1].expand(2, 4, 2**30 + 1, 16)}, ValueError, "up to 1073741824 tokens"),
        ({"key_mask": torch.ones(2, 6)}, TypeError, "key_mask.*float32"),
        ({"key_mask": torch.ones(2, 5).bool()}, ValueError, r"key_mask.*\[2, 5\]"),
        ({"within": "all"}, ValueError, "within.*'all'"),
        ({"blend": "both"}, ValueError, "blend.*'both'"),
        ({"blend": "outputs", "return_lse": True}, ValueError, "return_lse"),
        ({"window": 0}, ValueError, "window.*0"),
        ({"window": 2.5}, TypeError, r"window.*2\.5"),
        ({"softcap": 0}, ValueError, "softcap.*0"),
        ({"scale": math.inf}, ValueError, "scale.*inf"),
        ({"backend": "cuda"}, ValueError, "backend.*'cuda'"),
        ({"backend": "triton", "isolate": True}, ValueError, "backend='triton'.*isolate"),
        ({"backend": "triton", **dict.fromkeys("qkv", X.double())}, ValueError, "backend='triton'.*float64"),
        ({"backend": "triton", **dict.fromkeys("qkv", X.repeat(1, 1, 1, 17))}, ValueError, "up to 256, got 272"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        sk.sofa_attention(**{"q": X, "k": X, "v": X, "spans": sk.ImageSpans.from_lists([[(0, 2)]], 6), **change})


def test_architectures_outside_the_table():
    assert [tiles.family(name) for name in ("sm_75", "sm_87", "sm_121", "gfx90a")] == [None, "sm_86", "sm_86", "gfx942"]


def test_the_package_works_without_its_optional_parts():
    script = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None
import pytest, torch, sofa_kernels as sk
q, spans = torch.ones(1, 1, 4, 16), sk.ImageSpans.from_lists([[(0, 1), (2, 4)]], 4)
torch.testing.assert_close(sk.sofa_attention(q, q, q, spans), q)
for backend, reason in [("triton", "not installed"), ("cpu", "not built")]:
    with pytest.raises(ValueError, match=reason):
        sk.sofa_attention(q, q, q, spans, backend=backend)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"SOFA_KERNELS_LIBRARY": "absent"})
