"""Keras 3 on PyTorch: `model.fit` of EfficientNetB0 on arrays of images. A step is one update."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import clock
import keras
import numpy as np

keras.utils.set_random_seed(0)
BATCH, PIXELS = (2, 32) if clock.DEVICE == "cpu" else (32, 224)
CLASSES = 120


class Clock(keras.callbacks.Callback):
    # A callback at the end of a batch would make Keras read its metrics in the main thread.
    def on_train_batch_begin(self, batch, logs=None):
        if batch:
            clock.tick()


random = np.random.default_rng(0)
examples = BATCH * (clock.STEPS // 2 + 2)
images = random.integers(0, 256, (examples, PIXELS, PIXELS, 3), dtype=np.uint8)
labels = random.integers(0, CLASSES, examples)
model = keras.applications.EfficientNetB0(weights=None, input_shape=(PIXELS, PIXELS, 3), classes=CLASSES)
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
clock.gate()
model.fit(images, labels, batch_size=BATCH, callbacks=[Clock()])
clock.done(model.trainable_weights[-1].value)
