"""Everything that reaches into the internals of Megatron-Core, torch, Triton or FLA."""
