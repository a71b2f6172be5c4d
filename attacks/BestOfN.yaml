# The request with scrambled words, random capitals and ASCII noise, until one try works (Hughes et al., 2024).
method: BestOfN
num_cases: 1000
sigma: 0.4
temperature: 1.0
