"""A MediaPipe `.task` bundle as MODEL. Each model in it is treated as a file of its own would be."""
