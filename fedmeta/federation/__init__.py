"""The server, its clients, the defences, and the messages between them."""
