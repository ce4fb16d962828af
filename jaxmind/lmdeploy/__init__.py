"""LMDeploy's API: `pipeline`, and TurboMind's request-level `Engine` under it."""
