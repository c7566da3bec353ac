"""What each command returns, and prints with --json. `schemas/` says what the keys mean."""
