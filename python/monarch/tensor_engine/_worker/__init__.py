"""The actors that run a controller's instructions on each proc."""
