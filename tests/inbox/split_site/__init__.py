"""A project whose users are a custom model in SQLite, with the engine on another alias."""
