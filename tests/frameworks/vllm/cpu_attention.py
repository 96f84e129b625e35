"""Paged attention in plain PyTorch."""

import torch
from layouts import BLOCK
from vllm.attention.backends.abstract import AttentionBackend, AttentionImpl
from vllm.v1.attention.backends.utils import AttentionMetadataBuilder, CommonAttentionMetadata


class Attention(AttentionImpl):
    keys_and_values = None  # the worker sets it

    def __init__(self, num_heads, head_size, scale, *args, **kwargs):
        self.width, self.scale = head_size, scale

    def forward(self, layer, query, key, value, kv_cache, batch, **kwargs):
        if batch is None:  # the warm-up
            return query
        query, key, value = (each.unflatten(1, (-1, self.width)) for each in (query, key, value))
        keys, values = self.keys_and_values()
        slots = batch.slot_mapping[: len(query)]
        keys[slots // BLOCK, slots % BLOCK], values[slots // BLOCK, slots % BLOCK] = key, value
        results = []
        queries = query.split(batch.query_start_loc_cpu.diff().tolist())
        for new, length, table in zip(queries, batch.seq_lens_cpu, batch.block_table_tensor):
            positions = torch.arange(length)
            where = table[positions // BLOCK], positions % BLOCK
            heads_first = (each.transpose(0, 1) for each in (new, keys[where], values[where]))
            is_earlier = positions <= positions[-len(new) :, None]
            result = torch.nn.functional.scaled_dot_product_attention(
                *heads_first, is_earlier, scale=self.scale, enable_gqa=True
            )
            results.append(result.transpose(0, 1).flatten(1))
        return torch.cat(results)


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args):
        pass

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Backend(AttentionBackend):
    get_name = staticmethod(lambda: "PLAIN")
    get_builder_cls = staticmethod(lambda: Builder)
    get_impl_cls = staticmethod(lambda: Attention)
    get_metadata_cls = staticmethod(lambda: CommonAttentionMetadata)
