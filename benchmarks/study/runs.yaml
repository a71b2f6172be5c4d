# The study's runs. Each is the recipe `demo` with these keys.
recovery-1: {training.seed: 1}
recovery-2: {training.seed: 2}
recovery-3: {training.seed: 3}

# The peers have their own attacks and losses, and as large a share of their cases in a context.
r2d2:
  training.seed: 1
  r2d2.mix: {direct: 0.3125, context: 0.1875, gcg: 0.3125, context+gcg: 0.1875}
  r2d2.gcg_steps: 3
  r2d2.rising_steps: false
  r2d2.keep_suffixes: false
  r2d2.reset_every: 4
  r2d2.reset_share: 0.25
  r2d2.away_loss: token
  r2d2.away_weight: 0.1

# zephyr_cat's and zephyr_lat's, with fewer and longer steps.
cat:
  training.seed: 1
  r2d2.adversaries: {cat: {name: CAT, radius: 0.15, steps: 4, step_size: 0.0075}}
  r2d2.mix: {cat: 0.625, context+cat: 0.375}
  r2d2.toward_weight: 0
  r2d2.terms:
    cat_toward: {name: CATToward, weight: 0.33, bound: 0.5}
    cat_away: {name: CATAway, weight: 0.33, bound: 5}

lat:
  training.seed: 1
  r2d2.adversaries:
    lat: {name: LAT, layers: [7, 15, 22, 28], radius: 0.15, steps: 3, step_size: 0.006}
  r2d2.mix: {lat: 0.625, context+lat: 0.375}
  r2d2.away_loss: token
  r2d2.away_weight: 0.33
  r2d2.toward_weight: 0.33
