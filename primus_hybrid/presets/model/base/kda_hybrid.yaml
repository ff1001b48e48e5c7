# KDA and MLA in the shapes that stock vLLM, SGLang and llama.cpp run without padding.
defaults: [/model/base/llama@_here_, _self_]
# Ling's class, which holds these models, never ties the head, and has full-rank gates and a gate on MLA.
untie_embeddings_and_output_weights: true
kda_two_stage_gates: false
mla_output_gate: true
# llama.cpp has only the bounded decay beside RoPE.
kda_safe_gate: true
# SGLang needs KDA's values as wide as MLA's, and the MLA kernels of both servers need DeepSeek's sizes.
linear_key_head_dim: 128
linear_value_head_dim: 128
q_lora_rank: null
kv_lora_rank: 512
qk_head_dim: 128
qk_pos_emb_head_dim: 64
v_head_dim: 128
