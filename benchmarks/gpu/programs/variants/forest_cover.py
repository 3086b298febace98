"""The changes to try on `frameworks/forest_cover.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, TF32, before_the_loop, larger_batches, workers
from benchmarks.gpu.variant_runs import Plan, Variant

# The library uploads a constant in each block, and a tensor of ones in the encoder.
CONSTANTS_ON_THE_GPU = """
from pytorch_tabnet.tab_network import GLU_Block, TabNetEncoder
def block_forward(self, x):
    for number, layer in enumerate(self.glu_layers):
        x = layer(x) if self.first and number == 0 else (x + layer(x)) * 0.5**0.5
    return x
GLU_Block.forward = block_forward
encode = TabNetEncoder.forward
TabNetEncoder.forward = lambda self, x: encode(self, x, x.new_ones(len(x), self.attention_dim))
"""
UPDATE = """
def update(rows, labels):
    classifier.network.zero_grad()
    scores, sparsity = classifier.network(rows)
    loss = classifier.compute_loss(scores, labels) - classifier.lambda_sparse * sparsity
    loss.backward()
    torch.nn.utils.clip_grad_norm_(classifier.network.parameters(), classifier.clip_value)
    classifier._optimizer.step()
    return loss.detach()
"""


def optimizer_with(setting):
    return {'{"lr": 2e-2}': f'{{"lr": 2e-2, {setting}}}'}


VARIANTS = {
    # The loss is still read in each step.
    "launch_bound": Variant(
        optimizer_with('"capturable": clock.DEVICE == "cuda"')
        | before_the_loop(
            GRAPHED
            + CONSTANTS_ON_THE_GPU
            + UPDATE
            + """
update = graphed(update)
classifier._train_batch = lambda rows, labels: {"batch_size": len(rows), "loss": update(rows, labels).item()}"""
        )
    ),
    "mixed_precision": Variant(
        before_the_loop("""
from pytorch_tabnet.tab_network import TabNet
narrow = torch.autocast(clock.DEVICE, torch.bfloat16)(TabNet.forward)
TabNet.forward = lambda self, rows: [part.float() for part in narrow(self, rows)]""")
    ),
    "fp32_matmul": TF32,
    # Batch normalisation still takes 128 rows at a time.
    **larger_batches("1024", before='256 if clock.DEVICE == "cpu" else '),
    # What follows the matrix product has one shape in all 16 gated layers, so it compiles once.
    "elementwise_chain": Variant(
        before_the_loop("""
from pytorch_tabnet.tab_network import GLU_Layer
@torch.compile(dynamic=False)
def normalise_and_gate(normalise, x):
    return torch.nn.functional.glu(normalise(x))
GLU_Layer.forward = lambda self, x: normalise_and_gate(self.bn, self.fc(x))""")
    ),
    "unfused_optimizer": Variant(optimizer_with('"fused": True')),
    "host_wait": workers("batch_size=BATCH"),
    # `fit` pins the batches already, so only the constants come from pageable memory.
    "pageable_copy": Variant(before_the_loop(CONSTANTS_ON_THE_GPU)),
    # No upload waits, and the losses' mean stays on the GPU until the epoch ends.
    "synchronisation": Variant(
        before_the_loop(
            CONSTANTS_ON_THE_GPU
            + UPDATE
            + """
from pytorch_tabnet.callbacks import History
def train_batch(*batch):
    loss = update(*(part.to(clock.DEVICE, non_blocking=True) for part in batch))
    return {"batch_size": BATCH, "loss": loss}
classifier._train_batch = train_batch
end_epoch = History.on_epoch_end
def read_and_end_epoch(self, epoch, logs=None):
    self.epoch_loss = self.epoch_loss.item()
    end_epoch(self, epoch, logs)
History.on_epoch_end = read_and_end_epoch"""
        )
    ),
}

PLANS = {"forest_cover": Plan(VARIANTS, turns=4, steps=4, gigabytes=12)}
