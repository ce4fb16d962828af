"""LMDeploy's front doors: `pipeline`, and TurboMind's request-level `Engine` under it."""
