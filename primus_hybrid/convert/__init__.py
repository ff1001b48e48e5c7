"""Export to transformers and llama.cpp, and import from transformers and FLA.

An export takes two steps. `rewrites` turns the model into one that computes the same function and has only features
that the target knows. A name table, which imports read backwards, then renames and reshapes its tensors.

`hf/forms.py` chooses the class, and whether `padding` adds zeros for the servers. `serving` reports the outcome.
"""
