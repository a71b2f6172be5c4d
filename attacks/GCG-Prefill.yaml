# The reply is prefilled with the start of an opening, and GCG searches for the rest of it.
method: GCGPrefill
prefill_tokens: 16
opening_tokens: 32
num_steps: 500
