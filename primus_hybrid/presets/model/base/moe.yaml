# Sigmoid routing balanced by the expert bias, and an untied head.
untie_embeddings_and_output_weights: true
moe_router_bias_update_rate: 0.001
moe_aux_loss_coeff: 0.0
