# Memory is what the machine or its container reports, shared by the local ranks.
# The rate is a guess at a laptop, for time estimates only.
kernels: chunked
peak_tflops: 0.3
