"""Episodes: the data types, finding the plan, and files."""
