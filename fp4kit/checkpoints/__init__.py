"""Readers and the writer. They know files, never kernels."""
