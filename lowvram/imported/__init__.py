"""Reading the checkpoints that other tools have quantized."""
