"""An example shop that runs its orders on durable workflows."""
