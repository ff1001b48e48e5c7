"""The sublayers, built from Megatron-Core's parallel linears and our kernels."""
