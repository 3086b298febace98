"""The changes to try on `frameworks/image_classifier.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, TF32, before_the_loop
from benchmarks.gpu.variant_runs import Plan, Variant

WITH_TORCH = {"import numpy as np\n": "import numpy as np\nimport torch\n"}

# Keras reads a seed from the GPU for each dropout, and uploads the batch's size to average the loss.
KERAS_WITHOUT_WAITS = """
from keras.src.backend.torch import random as backend_random
backend_random.torch_seed_generator = lambda seed: None
model.compute_loss = lambda x, y, y_pred, *_, **__: keras.losses.sparse_categorical_crossentropy(y, y_pred).mean()
"""


VARIANTS = {
    "launch_bound": Variant(
        before_the_loop(GRAPHED + KERAS_WITHOUT_WAITS + "model.train_step = graphed(model.train_step)")
    ),
    "mixed_precision": Variant(
        {"CLASSES = 120\n": 'CLASSES = 120\nkeras.mixed_precision.set_global_policy("mixed_bfloat16")\n'}
    ),
    # Keras runs its pointwise convolutions as products.
    "fp32_matmul": Variant(WITH_TORCH | TF32.edits),
    "batch_size": Variant({"(32, 224)": "(64, 224)"}, work=2),
    # The whole model would compile for minutes. Its 49 batch norms share one function with dynamic shapes.
    "elementwise_chain": Variant(
        WITH_TORCH
        | before_the_loop("""
@torch.compile(dynamic=True)
def normalize(rows, gamma, beta, moving_mean, moving_variance):
    variance, mean = torch.var_mean(rows, 0, correction=0)
    with torch.no_grad():
        moving_mean.lerp_(mean, 0.01)
        moving_variance.lerp_(variance, 0.01)
    return (rows - mean) * (variance + 1e-3).rsqrt() * gamma + beta
def call(self, inputs, training=None, mask=None):
    if inputs.is_meta:
        return inputs
    # With an ordinary view, the compiler would specialize on the tensor behind it.
    rows = torch.ops.aten._unsafe_view(inputs.contiguous(), (-1, inputs.shape[-1]))
    weights = self.gamma, self.beta, self.moving_mean, self.moving_variance
    return normalize(rows, *(weight.value for weight in weights)).view(inputs.shape)
torch._dynamo.config.force_parameter_static_shapes = False
torch.fx.experimental._config.use_duck_shape = False
keras.layers.BatchNormalization.call = call""")
    ),
    "synchronisation": Variant(before_the_loop(KERAS_WITHOUT_WAITS)),
}

PLANS = {"image_classifier": Plan(VARIANTS, warm_up=3, turns=4, steps=3, gigabytes=40)}
