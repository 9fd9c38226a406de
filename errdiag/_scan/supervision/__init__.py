"""The controller's hold on its worker processes: starting, watching and ending them."""
