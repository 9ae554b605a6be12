"""LeWM in PyTorch, its checkpoint file, and conversion from and to stable-worldmodel."""
