# What Qwen's hybrids share: gated attention with normed queries and keys, of which RoPE rotates a quarter.
layernorm_zero_centered_gamma: true
qk_layernorm: true
attention_output_gate: true
rotary_percent: 0.25
