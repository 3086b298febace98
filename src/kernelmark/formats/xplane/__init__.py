"""The profiles that JAX and XLA write: the .xplane.pb, and the JSON that is made of it."""
