"""`compare`: errors of the outputs, the tensors to blame, and the gates."""
