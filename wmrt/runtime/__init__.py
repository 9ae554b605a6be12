"""Planning with a bundle. Nothing here imports torch unless a torch backend is chosen."""
