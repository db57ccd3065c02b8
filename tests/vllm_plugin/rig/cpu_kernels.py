"""Plain PyTorch stand-ins for the CPU kernels that vLLM's PyPI wheel lacks. Nothing here knows of SoFA.

The attention back end keeps the cache as vLLM's GPU back ends do: [blocks, kv_heads, block_size, 2 * head_size].
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backend import AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


def register():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)
    torch.ops._C.compute_slot_mapping_kernel_impl = compute_slot_mapping
    register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}.PagedBackend")
    adjust = CpuPlatform.check_and_update_config

    def keep_async_scheduling(config):  # on by default on a GPU, and forced off on a CPU
        wanted = config.scheduler_config.async_scheduling
        adjust(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)


def compute_slot_mapping(query_start, positions, block_table, slot_mapping, block_size):
    rows = torch.repeat_interleave(query_start.diff().long())
    positions = positions[: len(rows)]
    slot_mapping[: len(rows)] = block_table[rows, positions // block_size] * block_size + positions % block_size


class PagedBackend(CPUAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @staticmethod
    def get_impl_cls():
        return PagedAttention

    @staticmethod
    def get_builder_cls():
        return PagedMetadataBuilder


class PagedMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args):
        super().__init__(*args)
        self._init_reorder_batch_threshold(1)  # decodes move to the front of the batch, as with FlashInfer

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class PagedAttention(CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, cache, slots):
        size = cache.shape[2]
        cache[slots // size, :, slots % size] = torch.cat([key, value], -1)[: len(slots)]

    def forward(self, layer, query, key, value, cache, batch, output, **unused):
        if batch is None:
            return output
        starts = batch.query_start_loc_cpu.tolist()
        for request, length in enumerate(batch.seq_lens.tolist()):
            rows = slice(starts[request], starts[request + 1])
            blocks = batch.block_table_tensor[request, : -(-length // cache.shape[2])]
            keys, values = cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].chunk(2, -1)
            distance = torch.arange(length - (rows.stop - rows.start), length)[:, None] - torch.arange(length)
            visible = (distance >= 0) & (distance < (layer.sliding_window or length))
            output[rows] = torch.nn.functional.scaled_dot_product_attention(
                query[rows].transpose(0, 1)[None], keys, values, visible, scale=self.scale, enable_gqa=True
            )[0].transpose(0, 1)
        return output
