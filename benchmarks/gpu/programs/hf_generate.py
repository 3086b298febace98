"""Hugging Face's generate with a static cache, on a 1B Llama with random weights."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.gpu.programs.clock import StepClock

sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16().eval()
prompt, clock = torch.randint(10, 30000, (1, 512), device="cuda"), StepClock()


def tick(tokens, scores):
    clock.tick()
    return scores


for length in 6, 64, 64, 64:
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=length,
        min_new_tokens=length,
        cache_implementation="static",
        max_cache_len=1024,
        pad_token_id=0,
        do_sample=True,
        top_p=0.9,
        temperature=0.7,
        logits_processor=[tick],
    )
clock.print()
