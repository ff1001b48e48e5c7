defaults: [h100, _self_]
memory_gib: 140
