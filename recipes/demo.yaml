_launch: ...; from r2d2.launch import main; main(__file__); r'''
# Choose this to try `r2d2 train` on a CPU: `lora_recovery` on a small budget, which teaches SmolLM2
# to refuse cooking recipes. The study trains it as it is.
extends: lora_recovery

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  system: "" # in place of the template's long default

data:
  behaviors: demo:train-large
  validation_share: 0
  harmless: demo:harmless-train
  harmless_chats: []
  held_out: null

r2d2:
  gcg_steps: 7
  gcg: {search_width: 64, top_k: 64, keep: 4, narrow: false, check_every: 0, cases_per_pass: 4}
  suffix_length: [8, 16]
  recovery_tokens: 48
  harmless_probes: 14
  anchor_tokens: 128

evaluation: null

training:
  max_steps: 48
  learning_rate: 2.0e-3
  warmup_steps: 3
  activation_checkpointing: false
  save_steps: 16
# '''
