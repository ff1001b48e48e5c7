defaults: [h100, _self_]
memory_gib: 140
memory_gb_per_s: 4800
