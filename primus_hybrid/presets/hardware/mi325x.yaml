defaults: [mi300x, _self_]
memory_gib: 256
memory_gb_per_s: 6000
