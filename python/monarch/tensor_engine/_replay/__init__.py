"""Records a step in the controller, and replays it while its guards hold."""
