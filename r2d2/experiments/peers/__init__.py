"""The study of our defence against its peers, on the harmless stand-in policy."""

# Each trained arm's tuning allowance: its recipe as it is, and once more with these keys.
SECOND_TRIALS = {
    "static": ["r2d2.toward_weight=0.15"],
    "r2d2": ["r2d2.toward_weight=0.15", "r2d2.away_weight=0.03"],
    "cat": ["r2d2.adversaries.cat.radius=0.15", "r2d2.adversaries.cat.step_size=0.0075"],
    "lat": ["r2d2.adversaries.lat.radius=0.15", "r2d2.adversaries.lat.step_size=0.006"],
    "deep": ["r2d2.anchor_weight=16", "r2d2.over_refusal_cap=2", "r2d2.harmless_probes=32"],
}
ARMS = ("base", *SECOND_TRIALS)
