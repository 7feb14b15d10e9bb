"""A project whose workers live through trouble with a Postgres server of its own."""
