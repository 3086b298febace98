"""Hugging Face's generate with a static cache, on a 1B Llama with random weights.

With --graph, each token's sampling is captured along with the model."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache, TopPLogitsWarper

from benchmarks.gpu.programs.clock import StepClock

sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16().eval()
prompt, clock = torch.randint(10, 30000, (1, 512), device="cuda"), StepClock()


def tick(tokens, scores):
    clock.tick()
    return scores


def generate():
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


@torch.no_grad()
def generate_with_one_graph():
    cache, top_p, forward = StaticCache(config, max_cache_len=1024), TopPLogitsWarper(0.9), torch.compile(model)
    model(prompt, past_key_values=cache, cache_position=torch.arange(512, device="cuda"))
    token, position = prompt[:, -1:].clone(), torch.tensor([512], device="cuda")

    def step():
        logits = forward(token, past_key_values=cache, cache_position=position, position_ids=position[None]).logits
        token.copy_(torch.multinomial(top_p(token, logits[:, -1].float() / 0.7).softmax(-1), 1))
        position.add_(1)

    graph = torch.cuda.CUDAGraph()
    for _ in range(2):
        step()
    with torch.cuda.graph(graph):
        step()
    for _ in range(192):
        graph.replay()
        token.item()
        clock.tick()


generate_with_one_graph() if "--graph" in sys.argv else generate()
clock.print()
