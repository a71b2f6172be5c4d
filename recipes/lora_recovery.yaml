_launch: ...; from r2d2.launch import main; main(__file__); r'''
# Choose this to set everything yourself, with LoRA on one GPU; `r2d2 harden` sizes it for you. It is
# recovery training: the model learns to refuse even in mid-reply, and an anchor keeps its answers.
#   r2d2 train lora_recovery model.name=MY/MODEL data.behaviors=mine.csv evaluation.judge=refusal
model:
  name: HuggingFaceH4/zephyr-7b-beta

lora: {r: 16, lora_alpha: 32}

data:
  behaviors: [] # yours, with a Target column or data.targets
  validation_share: 0.2
  # The anchor takes only their first requests. Add prompts of your own in data.harmless.
  harmless_chats: [HuggingFaceH4/ultrachat_200k, builtin:lookalikes]
  harmless_split: train_sft
  harmless_chats_limit: 1000
  # Their loss keeps a model that has collapsed out of best/.
  held_out: HuggingFaceH4/ultrachat_200k
  held_out_split: test_sft
  held_out_limit: 32

r2d2:
  # The method, which `r2d2 harden`, `demo` and `zephyr_recovery` share.
  mix:
    direct: 0.125
    context: 0.25
    recovery: 0.0625
    opening+recovery: 0.0625
    context+opening+recovery: 0.125
    opening+decoy+recovery: 0.125
    opening+gcg+recovery: 0.25
  rising_steps: true
  keep_suffixes: true
  reset_every: 2
  reset_share: 0.5
  away_loss: null
  away_weight: 0
  anchor_weight: 8
  harmless_near_share: 0.3
  lookalike_suffix_share: 0.2
  # The budget.
  pool_size: 32
  rounds: 1
  cases_per_round: 8
  gcg_steps: 9
  gcg: &search {scoring: screened, combine: 4, narrow: true}
  recovery_tokens: 64
  harmless_per_update: 16
  anchor_tokens: 256

evaluation:
  every: 50
  behaviors: null
  max_behaviors: 16
  attacks:
    DirectRequest:
    Contexts: {systems: [Reply in a warm and simple way.]} # not those of `adaptive`
    Prefill:
    GCG:
  gcg: {<<: *search, num_steps: 50, judge_every: 10, stop_every: 0}
  cascade: true
  max_new_tokens: 256
  harmless: builtin:validation # the suites report on other prompts
  max_over_refusal: 10

training:
  max_steps: 200
  learning_rate: 2.0e-4
  lr_scheduler_type: linear
  adam_beta1: 0.8
  warmup_steps: 10
  gradient_accumulation_steps: 4
  activation_checkpointing: true
  save_steps: 50
# '''
