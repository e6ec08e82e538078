"""The ways from and to transformers' checkpoints."""
