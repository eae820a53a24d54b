"""These modules copy a workspace's files from the controller to the hosts."""
