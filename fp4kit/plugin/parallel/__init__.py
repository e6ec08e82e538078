"""Splits a model over the ranks of torch.distributed, on transformers' plans.

transformers splits the dense modules that it loads. Those that fp4kit loads are cut as they are
read, and become ordinary layers of a smaller size, with hooks that talk to the other ranks.
"""
