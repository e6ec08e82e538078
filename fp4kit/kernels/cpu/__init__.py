"""The CPU back ends: one C kernel, built for several instruction sets."""
