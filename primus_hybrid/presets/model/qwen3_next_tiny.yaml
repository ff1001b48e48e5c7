# Qwen3-Next, and Qwen3.5 with experts: softmax routing and a gated shared expert.
defaults: [qwen3_5_tiny@_here_, base/softmax_moe@_here_, _self_]
hybrid_layer_pattern: "GEGEGE*E"
num_experts: 8
moe_ffn_hidden_size: 64
moe_shared_expert_intermediate_size: 64
moe_shared_expert_gate: true
moe_router_topk: 2
