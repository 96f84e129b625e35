"""A random Llama, and the tokens that transformers gives for it in one process."""

import random

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 256


def prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def new_model(seed):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.2,
    )
    return LlamaForCausalLM(config)


@torch.no_grad()
def greedy(model, tokens, count):
    tokens = torch.tensor([tokens])
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[0, -count:].tolist()


class TinyLlama:
    def __init__(self, folder):
        self.folder, self.model = str(folder), new_model(0)
        self.model.save_pretrained(folder)
