"""What the tests share: small models, and ways to run them and the command."""
