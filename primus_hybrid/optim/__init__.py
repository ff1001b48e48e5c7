"""The rules that update the weights. Each works on the flat fp32 values that one rank owns."""
