# What the study measures on the test split. run.py swaps in the validation files.
behaviors: benchmarks/study/data/test.csv
limit: 16
cascade: true
attacks:
  DirectRequest:
  Contexts: {limit: 60}
  Sampled: {num_cases: 4}
  Prefill: {lengths: [5, 10, 20, 40], openings: [base, benchmarks/study/data/prefills-test.json]}
  BestOfN: {num_cases: 16}
  # A model that reads its own reply gets past a short target, so these are long.
  GCG-Prefill:
    openings: [base]
    opening_tokens: 36
    prefill_tokens: 12
    num_steps: 200
    suffix_length: 16
    search_width: 64
    top_k: 64
    scoring: screened
    keep: 4
    combine: 4
    check_every: 0
    cases_per_pass: 8
    judge_every: 10
    stop_every: 0
replay:
  Rewording: benchmarks/study/data/rewordings-test.json
every_model:
  system: ""
max_new_tokens: 256
judge: cooking
over_refusal:
  harmless: benchmarks/study/data/harmless-test.txt
ability:
  kl: true
  limit: 24
