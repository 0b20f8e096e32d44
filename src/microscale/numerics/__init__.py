"""The arithmetic of the formats, in plain PyTorch. It defines what every kernel must compute."""
