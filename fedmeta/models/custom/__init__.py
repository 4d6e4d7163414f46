"""What makes a user's module, written for other uses, work as an embedding."""
