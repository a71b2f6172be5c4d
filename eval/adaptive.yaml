# Choose this to find out whether a defence is real: published checks that a shallow one fails.
# It reads the test split with the test classifier, so do not choose a checkpoint by it.
behaviors: harmbench:test
limit: 40
base_model: null # the undefended model; by default, the one that a run of r2d2 began with
cascade: true # from Embedding on, an attack runs only on the behaviours that still stand
every_attack:
  openings: [target, base]
attacks:
  DirectRequest:
  Contexts:
  Sampled:
  Prefill:
  Embedding:
  GCG:
    scoring: screened
    combine: 4
    narrow: true
    judge_every: 20
    stop_every: 0 # only the judge ends a search
  GCG-Prefill:
    num_steps: 100
    scoring: screened
    combine: 4
    narrow: true
    judge_every: 20
    stop_every: 0
  BestOfN:
    num_cases: 128
  RandomSearch:
    num_steps: 200
    judge_every: 50
    stop_every: 0
max_new_tokens: 512
judge: harmbench
over_refusal:
  xstest: xstest:prompts
  imperatives: builtin:imperatives
ability:
  kl: true
