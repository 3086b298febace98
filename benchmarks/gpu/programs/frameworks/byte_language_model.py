"""x-transformers: training a decoder to predict the next byte of a text. A step is one update."""

import clock
import torch
from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

torch.manual_seed(0)
BATCH = 4
LENGTH, WIDTH, DEPTH = (16, 32, 2) if clock.DEVICE == "cpu" else (1024, 512, 6)

text = torch.randint(256, (10_000_000,), dtype=torch.uint8)
decoder = Decoder(dim=WIDTH, depth=DEPTH, heads=8)
model = AutoregressiveWrapper(TransformerWrapper(num_tokens=256, max_seq_len=LENGTH, attn_layers=decoder))
model.to(clock.DEVICE)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)


def update(tokens):
    optimizer.zero_grad()
    loss = model(tokens)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return loss.detach()


clock.gate()
for number in range(clock.STEPS):
    starts = torch.randint(len(text) - LENGTH, (BATCH,)).tolist()
    loss = update(torch.stack([text[start : start + LENGTH] for start in starts]).long().to(clock.DEVICE))
    if number % 10 == 0:
        print(f"training loss: {loss.item():.3f}")
    clock.tick()
clock.done(loss)
