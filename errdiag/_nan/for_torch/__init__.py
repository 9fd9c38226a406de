"""Replays PyTorch steps. Imported only once the user's code has loaded that framework."""
