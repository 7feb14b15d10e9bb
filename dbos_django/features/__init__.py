"""The public calls, each feature in one module or package together with its SQL."""
