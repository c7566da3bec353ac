"""GPTQ: fits each layer to its real inputs, and rounds its weights so that their errors cancel."""
