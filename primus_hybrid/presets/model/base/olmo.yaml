# OLMo Hybrid's options: attention blocks normalise their outputs, and GDN's beta reaches 2.
post_norm_attention_blocks: true
qk_layernorm: true
qk_layernorm_across_heads: true
linear_allow_neg_eigval: true
linear_layernorm_epsilon: 1.0e-5
