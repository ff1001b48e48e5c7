defaults: [mi300x, _self_]
memory_gib: 256
