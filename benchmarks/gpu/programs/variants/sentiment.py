"""The changes to try on `frameworks/sentiment.py`."""

from benchmarks.gpu.programs.edits import CAPTURABLE, GRAPHED, TF32, before_the_loop, larger_batches, under_autocast
from benchmarks.gpu.variant_runs import Plan, Variant


def net_with(setting):
    return {"    max_epochs=1,\n": f"    max_epochs=1,\n    {setting},\n"}


VARIANTS = {
    # skorch reads the loss after `train_step`.
    "launch_bound": Variant(
        net_with(f"optimizer__{CAPTURABLE}")
        | before_the_loop(GRAPHED + "NeuralNetClassifier.train_step = graphed(NeuralNetClassifier.train_step)")
    ),
    "mixed_precision": under_autocast("Classifier.forward", gives_float32=True),
    "fp32_matmul": TF32,
    **larger_batches("128", before='4 if clock.DEVICE == "cpu" else '),
    # The compiler leaves the LSTM itself to cuDNN.
    "elementwise_chain": Variant(net_with("compile=True")),
    "unfused_optimizer": Variant(net_with("optimizer__fused=True")),
    "host_wait": Variant(net_with("iterator_train__num_workers=4"), skip=9),
    # skorch has no setting for an upload that does not wait.
    "pageable_copy": Variant(
        net_with("iterator_train__pin_memory=True")
        | before_the_loop("""
train_step = NeuralNetClassifier.train_step
def upload_and_train(self, batch):
    return train_step(self, [part.to(clock.DEVICE, non_blocking=True) for part in batch])
NeuralNetClassifier.train_step = upload_and_train""")
    ),
    # The losses are read when the epoch ends.
    "synchronisation": Variant(
        before_the_loop("""
def run_single_epoch(self, iterator, training, prefix, step_fn):
    losses = []
    for batch in iterator:
        self.notify("on_batch_begin", batch=batch, training=training)
        step = step_fn(batch)
        losses.append(step["loss"].detach())
        self.notify("on_batch_end", batch=batch, training=training, **step)
    self.history.record(prefix + "_loss", torch.stack(losses).mean().item())
NeuralNetClassifier.run_single_epoch = run_single_epoch""")
    ),
}

PLANS = {"sentiment": Plan(VARIANTS, turns=4, steps=6, forks=False, gigabytes=32)}
