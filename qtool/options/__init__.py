"""What the user asked for: flags, rules and recipes."""
