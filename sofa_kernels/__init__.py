"""Fused, exact kernels for SoFA attention and VDD decoding."""

from .attention import flash_attn_func, flash_attn_varlen_func, sofa_attention
from .spans import ImageSpans

__all__ = ["ImageSpans", "flash_attn_func", "flash_attn_varlen_func", "sofa_attention"]
