"""`monarch dashboard` serves a web page about a job, its Prometheus metrics and SQL queries."""
