"""Takes many samples through a model a layer at a time, and gathers what the solver needs."""
