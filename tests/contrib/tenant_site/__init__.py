"""A project that uses django-tenants. Each schema has its own table of groups."""
