"""Two emulated hosts joined by Soft-RoCE, and a way to run commands on any host."""
