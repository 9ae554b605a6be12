"""The solver's steps, as NumPy (host.py) and as CUDA (cuda.py and the .cu files), behind `Device`."""
