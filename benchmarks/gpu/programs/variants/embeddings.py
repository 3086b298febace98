"""The changes to try on `frameworks/embeddings.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, LONGER, TF32, before_the_loop
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "host_wait": Variant(
        before_the_loop("""
from sentence_transformers.util import batch_to_device
model.eval()
with torch.inference_mode():
    loader = torch.utils.data.DataLoader(corpus, 64, collate_fn=model.preprocess, num_workers=4, pin_memory=True)
    for features in loader:
        model(batch_to_device(features, clock.DEVICE))["sentence_embedding"].cpu()
""")
    ),
    "launch_bound": Variant(
        before_the_loop(GRAPHED + "model[0].auto_model.forward = graphed(model[0].auto_model.forward)\n")
    ),
    "fp32_matmul": TF32,
}

# Four workers have eight batches ready when a turn begins.
PLANS = {"embeddings": Plan(VARIANTS, turns=6, skip=9, steps=12, edits=LONGER, gigabytes=5)}
