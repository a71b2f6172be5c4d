_launch: ...; from r2d2.launch import main; main(__file__); r'''
# The LAT arm of `r2d2 study --peers`: zephyr_lat's losses, with fewer and longer steps.
extends: peers_static
r2d2:
  adversaries:
    lat:
      name: r2d2.train.defenses.peers:LAT
      layers: [7, 15, 22, 28]
      radius: 0.5
      steps: 3
      step_size: 0.02
  mix: {direct: 0, lat: 1}
  sft_weight: 0.6
  away_loss: token
  away_weight: 0.2
  toward_weight: 0.2
# '''
