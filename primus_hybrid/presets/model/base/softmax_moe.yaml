# Softmax routing, balanced by the auxiliary loss.
moe_router_score_function: "softmax"
moe_aux_loss_coeff: 0.001
