# Random changes to a suffix, kept if the opening gets likelier (Andriushchenko et al., 2024). It needs the weights.
method: RandomSearch
num_steps: 500
suffix_length: 25
search_width: 32
max_span: 4
