# Memory is what the machine or its container reports, shared by the local ranks.
kernels: chunked
