"""The CUDA back ends: sources, compile cache, launch, and the choice of config."""
