"""The Hessian of each layer, from its inputs and the results that it should give."""
