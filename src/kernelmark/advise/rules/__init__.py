"""One rule a file: what it finds, why that is slow, an example and the fix; then a `check` that stops at any doubt."""
