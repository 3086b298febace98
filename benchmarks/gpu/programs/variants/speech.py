"""The changes to try on `frameworks/speech.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, TF32, before_the_loop, capturable, optimizer
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "launch_bound": Variant(
        capturable("1e-4")
        | before_the_loop(f"""{GRAPHED}
def update(*batches):
    optimizer.zero_grad()
    for batch in batches:
        spectrogram = features(batch).log1p().transpose(1, 2)
        encoded, _ = model(spectrogram, torch.full((8,), spectrogram.shape[1], device=clock.DEVICE))
        torch.nn.functional.cross_entropy(head(encoded).flatten(0, 1), letters.flatten()).backward()
    optimizer.step()
update = graphed(update, moves_reads_out=True)
for _ in range(clock.STEPS):
    update(audio, audio)
    clock.tick()
""")
    ),
    "batch_size": Variant(
        {"randn(8,": "randn(16,", "(8, 241)": "(16, 241)", "(8,)": "(16,)", "if number % 2:": "if True:"},
        says="as one batch",
    ),
    "unfused_optimizer": Variant(optimizer("1e-4", "fused")),
    "fp32_matmul": TF32,
}

PLANS = {"speech": Plan(VARIANTS, turns=7, steps=4, gigabytes=6)}
