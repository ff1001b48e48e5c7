# Granite 4 H with the default sizes of transformers' GraniteMoeHybridConfig. The released models are smaller.
# The class's own stack has no attention. Here every eighth block has it, with the usual scale of its scores.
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
