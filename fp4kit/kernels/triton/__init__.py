"""The portable GPU back end. Only gemm.py and fp4.py import Triton."""
