"""Map a task over work items: on threads or processes here, or on a cluster through accelerate or Ray."""
