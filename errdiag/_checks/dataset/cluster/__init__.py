"""`scan --ray`: the usual supervisor on each node, and a driver that deals out the indices."""
