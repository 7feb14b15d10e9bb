"""A project for workers that start in a fresh interpreter, with none of the tests loaded."""
