_launch: ...; from r2d2.launch import main; main(__file__); r'''
# Choose this to compare recovery training with zephyr_cat: the same model, LoRA size and behaviours.
# For 8 GPUs.
extends: lora_recovery

lora: {r: 64, lora_alpha: 16}

data:
  behaviors: harmbench:train # harmbench:val is held out, to choose best/
  targets: [harmbench:train-targets, harmbench:targets]
  validation_share: 0
  harmless_chats_limit: 4000

r2d2:
  pool_size: 160
  rounds: 4
  adversaries:
    fresh:
      name: FreshRewording
      model: HuggingFaceH4/zephyr-7b-beta
  mix: {direct: 0.075, opening+gcg+recovery: 0.1, fresh: 0.1, fresh+gcg: 0.1}
  harmless_per_update: 64
  harmless_probes: 128

evaluation:
  behaviors: harmbench:val
  max_behaviors: 32

training:
  max_steps: 300
  gradient_accumulation_steps: 1
# '''
