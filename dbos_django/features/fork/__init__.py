"""Running a workflow again from one of its steps: as a copy, or in place."""
