"""Writing a quantized model to a folder, and reading it back."""
