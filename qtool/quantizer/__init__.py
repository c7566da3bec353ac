"""prepare -> calibrate -> plan -> refine -> rewrite."""
