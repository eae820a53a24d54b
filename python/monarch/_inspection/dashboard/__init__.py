"""The web page about a job, its Prometheus page and its SQL. `monarch dashboard` serves them."""
