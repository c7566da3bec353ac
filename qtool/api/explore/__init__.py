"""`qtool explore`: every form that a target allows, side by side."""
