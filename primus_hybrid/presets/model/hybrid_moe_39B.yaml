# Mamba2, attention in every eighth block, and a few large experts. It is no released model.
# The sizes are the defaults of transformers' GraniteMoeHybridConfig.
defaults: [base/softmax_moe@_here_, _self_]
hybrid_layer_pattern: "MEMEMEMEME*EMEMEMEMEMEMEME*EMEMEMEMEMEMEME*EMEMEMEMEMEMEME*EMEME"
hidden_size: 4096
vocab_size: 32000
untie_embeddings_and_output_weights: true
mamba_expand: 2
mamba_head_dim: 64
mamba_state_dim: 256
mamba_num_groups: 1
num_attention_heads: 32
rope_type: "none"
num_experts: 8
moe_ffn_hidden_size: 11008
moe_shared_expert_intermediate_size: 1024
moe_router_topk: 2
