"""Running a project on Linux as if on Windows or macOS, with what those lack taken away."""
