"""SoFA attention: the public calls, the op behind them, and its back ends."""

from .api import sofa_attention
from .flash import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "sofa_attention"]
