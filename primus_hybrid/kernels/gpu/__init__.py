"""The Triton kernels. Importing `backend` imports FLA, which takes seconds."""
